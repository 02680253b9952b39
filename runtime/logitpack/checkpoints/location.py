"""A folder or a hub repository, whose files are fetched only when they are needed."""

import json
import os
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

from logitpack.errors import Error, InputError


class Location:
    """`marker` is a file that must be there. It pins the revision, so that all files match."""

    def __init__(
        self, name: str | os.PathLike[str], revision: str | None, marker: str | None
    ) -> None:
        if not isinstance(name, str | os.PathLike):
            raise InputError(
                f"expected a hub id or a folder, not {type(name).__name__}; "
                "for a model in memory, use logitpack.from_transformers"
            )
        self.name, self.revision = os.fspath(name), None if revision is None else str(revision)
        path = Path(self.name).expanduser()
        self.folder = path.resolve() if self.name and path.is_dir() else None
        if path.is_file():
            raise InputError(f"{self.name} is a file; give the folder that holds it")
        if self.folder is None and (isinstance(name, os.PathLike) or self.name[:1] in "./~"):
            raise InputError(f"the folder {self.name!r} does not exist; check the path")
        if marker is None:
            return
        found = self.find(marker)
        if found is None:
            is_adapter = self.find("adapter_config.json") is not None
            remedy = (
                "load its base model, with this as adapter=" if is_adapter else "check the name"
            )
            raise InputError(f"{self.name} has no {marker}; {remedy}")
        self.revision = found.parent.name if self.folder is None else None

    def find(self, filename: str) -> Path | None:
        if self.folder is None:
            return self._download(filename)
        return self.folder / filename if (self.folder / filename).is_file() else None

    def read_json(self, filename: str) -> dict[str, Any]:
        """Empty if the file is absent."""
        path = self.find(filename)
        try:
            contents = json.loads(path.read_bytes()) if path else {}
        except OSError as error:
            raise InputError(f"{path} cannot be read ({error.strerror}); check it") from None
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON ({error}); mend or replace it") from None
        if not isinstance(contents, dict):
            raise InputError(f"{path} must hold a JSON object; mend or replace it")
        return contents

    def _download(self, filename: str) -> Path | None:
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

        pinned = re.fullmatch("[0-9a-f]{40}", self.revision or "")
        try:
            if pinned and (
                known := try_to_load_from_cache(self.name, filename, revision=self.revision)
            ):
                return Path(known) if isinstance(known, str) else None  # else known to be absent
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            if pinned and constants.HF_HUB_OFFLINE:  # the cache then is the repository
                return None
            # A mirror may answer 404 without the hub's header that says what is missing.
            response = getattr(error.__cause__, "response", None)
            if pinned and getattr(response, "status_code", None) == HTTPStatus.NOT_FOUND:
                return None
            raise Error(
                f"{self.name} is not a folder, and its {filename} could not be fetched from the "
                "hub; check the name and network, or set HF_HUB_OFFLINE=1 to use the cache alone"
            ) from error
        except errors.EntryNotFoundError:
            return None
        except errors.RevisionNotFoundError:
            raise InputError(f"{self.name} has no revision {self.revision!r}; check it") from None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise InputError(
                f"{self.name!r} is neither a folder nor a hub repository that you can read "
                f"({str(error).strip().splitlines()[0]}); check the name, or log in if it is gated"
            ) from error
        except OSError as error:
            raise Error(
                f"{filename} of {self.name} could not be downloaded ({error}); "
                "check the disk and the network"
            ) from error
