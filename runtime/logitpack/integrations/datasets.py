"""What jobs need of the `datasets` library: its downloads, and the folders that it saves."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from logitpack.errors import InputError, import_extra

__all__: list[str] = []


def download(name: str, subset: str | None, split: str) -> list[Path]:
    """The Arrow files that `datasets` makes of one split. It fetches no other split."""
    datasets = import_extra("datasets", "datasets", "Reading a data set from the hub")
    try:
        files = datasets.load_dataset_builder(name, subset).config.data_files
        if files and split not in files:
            raise ValueError(f"its splits are {', '.join(map(str, files))}")
        only = {"data_files": {split: files[split]}} if files else {}
        dataset = datasets.load_dataset(
            name, subset, split=split, verification_mode="no_checks", **only
        )
    except Exception as error:  # Its errors have no common base.
        cause = " ".join(str(error.__cause__ or error).split())
        raise InputError(
            f"{name} is not a file, and its split {split!r} did not load from the hub "
            f"({cause:.400}); check the name, --subset and --split"
        ) from error
    return [Path(each["filename"]) for each in dataset.cache_files]


def saved_files(folder: Path) -> list[Path]:
    """The data files of a folder that `datasets` saved. It may have cached others there since."""
    if not (folder / "dataset_info.json").exists() or not (folder / "state.json").exists():
        return []
    try:
        listed = json.loads((folder / "state.json").read_bytes())["_data_files"]
        return [folder / Path(each["filename"]).name for each in listed]
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{folder / 'state.json'} is damaged; save the data set again") from None


def describe_outputs(source: Path, target: Path, settings: Any, has_splits: bool) -> None:
    """Let `load_from_disk` open `target`, if it holds the outputs of a folder that was saved."""
    saved = saved_files(source)
    if not saved or not all((target / each.name).exists() for each in saved):
        return
    state = json.loads((source / "state.json").read_bytes())
    info = json.loads((source / "dataset_info.json").read_bytes())
    # The features come from the files, and `datasets` caches results under the fingerprint.
    fingerprint = hashlib.sha256(repr((state, settings)).encode()).hexdigest()[:16]
    state |= {"_fingerprint": fingerprint, "_format_columns": None}
    (target / "state.json").write_text(json.dumps(state))
    (target / "dataset_info.json").write_text(json.dumps(info | {"features": None}))
    if has_splits and (splits := source.parent / "dataset_dict.json").exists():
        shutil.copyfile(splits, target.parent / splits.name)
