"""A folder or a hub repository, whose files are fetched only when they are needed."""

import json
import os
import re
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

from logitpack.arguments import flag
from logitpack.errors import Error, InputError
from logitpack.options import Name


@dataclass(frozen=True)
class Hub:
    """How to reach the hub. Each field means what it does in transformers' `from_pretrained`."""

    token: str | bool | None = field(default=None, repr=False)
    cache_dir: Name | None = None  # It holds downloaded files, not compiled graphs.
    local_files_only: bool = False

    def __post_init__(self) -> None:
        flag("local_files_only", self.local_files_only)
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise InputError(f"cache_dir must be a folder, not {type(self.cache_dir).__name__}")
        # The message must not show the token, as an HTTP library's would.
        is_word = isinstance(self.token, str) and re.fullmatch("[!-~]+", self.token)
        if not is_word and not isinstance(self.token, bool | None):
            raise InputError(
                "token must be True, False or an access token, without spaces or line breaks"
            )


DEFAULT_HUB = Hub()


class Location:
    """A folder or a hub repository, which must have the file `marker` if that is given.

    The first file found pins the revision to a commit, so that all files match.
    """

    def __init__(
        self, name: Name, revision: str | None, marker: str | None, hub: Hub = DEFAULT_HUB
    ) -> None:
        if not isinstance(name, str | os.PathLike):
            raise InputError(
                f"expected a hub id or a folder, not {type(name).__name__}; "
                "for a model in memory, use logitpack.from_transformers"
            )
        self.name = os.fspath(name)
        path = Path(self.name).expanduser()
        self.folder = path.resolve() if self.name and path.is_dir() else None
        if path.is_file():
            raise InputError(f"{self.name} is a file; give the folder that holds it")
        if self.folder is None and (isinstance(name, os.PathLike) or self.name[:1] in "./~"):
            raise InputError(f"the folder {self.name!r} does not exist; check the path")
        self.revision = None if self.folder or revision is None else str(revision)
        self.hub = hub
        self._refusal: Error | None = None  # If only the cache is being read, this says why.
        if marker is not None:
            self.require(marker)

    def require(self, marker: str) -> None:
        if self.find(marker) is None:
            is_adapter = self.find("adapter_config.json") is not None
            remedy = (
                "it is an adapter, so name its base model in its place"
                if is_adapter
                else "check the name, and for a GGUF file pass gguf_file="
            )
            raise self.missing(f"{self.name} has no {marker}; {remedy}")

    def missing(self, message: str) -> Error:
        """The error for a file that was not found. If the hub was out of reach, it says that."""
        return self._refusal or InputError(message)

    @property
    def hub_arguments(self) -> dict[str, Any]:
        """Keywords with which huggingface_hub and transformers find the same files."""
        return {
            "revision": self.revision,
            "token": self.hub.token,
            "cache_dir": self.hub.cache_dir and str(Path(self.hub.cache_dir).expanduser()),
            "local_files_only": self.hub.local_files_only or self._refusal is not None,
        }

    def find(self, filename: str) -> Path | None:
        if self.folder is None:
            return self._download(filename)
        return self.folder / filename if (self.folder / filename).is_file() else None

    def read_json(self, filename: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if the file is absent."""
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

        arguments = self.hub_arguments
        pinned = re.fullmatch("[0-9a-f]{40}", self.revision or "")
        try:
            if pinned:
                cache_dir = arguments["cache_dir"]
                if known := try_to_load_from_cache(self.name, filename, cache_dir, self.revision):
                    # Anything but a path is the cache's record that the file does not exist.
                    return Path(known) if isinstance(known, str) else None
            path = Path(hf_hub_download(self.name, filename, **arguments))
        except errors.LocalEntryNotFoundError as error:
            if arguments["local_files_only"] or constants.HF_HUB_OFFLINE:
                self._refusal = self._refusal or Error(
                    f"{self.name} is not a folder or wholly in the cache, and its files could not "
                    "be fetched; check the name, or unset HF_HUB_OFFLINE and local_files_only"
                )
                return None
            # A mirror may answer 404 without the hub's header that says what is missing.
            response = getattr(error.__cause__, "response", None)
            if getattr(response, "status_code", None) == HTTPStatus.NOT_FOUND:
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
            what = (
                "is gated, and not wholly in the cache; accept its terms on the hub, then"
                if isinstance(error, errors.GatedRepoError)
                else "is neither a folder nor a hub repository that you can read "
                f"({str(error).strip().splitlines()[0]}); check the name, and if it is private,"
            )
            refusal = InputError(f"{self.name!r} {what} set HF_TOKEN or pass token=")
            if not is_denial(error):
                raise refusal from error
            # Without access, the hub will not even say that a file is absent. The cache may
            # still hold the whole model, so from here on it stands for the repository.
            self._refusal = refusal
            return None
        except errors.LocalTokenNotFoundError:
            raise InputError("token=True needs a saved token; log in or set HF_TOKEN") from None
        except OSError as error:
            raise Error(
                f"{filename} of {self.name} could not be downloaded ({error}); "
                "check the disk and the network"
            ) from error
        self.revision = path.parts[-len(Path(filename).parts) - 1]  # This is the snapshot's name.
        return path


def is_denial(error: BaseException | None) -> bool:
    """Whether the error comes from the hub's refusing access to a gated or private repository."""
    from huggingface_hub.errors import RepositoryNotFoundError  # GatedRepoError is one too.

    return error is not None and (
        isinstance(error, RepositoryNotFoundError) or is_denial(error.__cause__)
    )
