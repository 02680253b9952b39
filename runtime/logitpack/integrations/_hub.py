"""The keywords with which transformers finds files: `token`, `cache_dir` and `local_files_only`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from logitpack.checkpoints.location import Hub

HUB_KEYWORDS = frozenset({"local_files_only", "token", "use_auth_token"})


def split_hub(
    name: Any, options: Mapping[str, Any], filename: str = "config.json"
) -> tuple[Hub, dict[str, Any]]:
    """How to fetch `name`, and the remaining options.

    `cache_dir` stays among them, since it also holds the compiled graphs. Callers that use it
    only for those keep their weights in the usual cache, so a `filename` found only there counts.
    """
    token, folder = options.get("token", options.get("use_auth_token")), options.get("cache_dir")
    hub = Hub(token, folder, options.get("local_files_only") or False)
    wanted = name, str(options.get("gguf_file") or filename), options.get("revision")
    if folder is not None and not _is_cached(*wanted, folder) and _is_cached(*wanted, None):
        hub = replace(hub, cache_dir=None)
    return hub, {key: value for key, value in options.items() if key not in HUB_KEYWORDS}


def _is_cached(
    name: Any, filename: str, revision: Any, folder: str | os.PathLike[str] | None
) -> bool:
    from huggingface_hub import errors, try_to_load_from_cache

    cache = None if folder is None else Path(folder).expanduser()
    try:
        found = try_to_load_from_cache(str(name), filename, cache, str(revision or "main"))
    except errors.HFValidationError:  # It is the path of a folder, not a hub id.
        return False
    return isinstance(found, str)
