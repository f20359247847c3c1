"""A tokenizer's files on the Hugging Face Hub, all from one commit.

The Hub's client takes longer to import than a cached tokenizer takes to load. So the cache, whose
layout is documented, is read directly, and the client is imported only to fetch.
"""

import contextlib
import dataclasses
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants

from jaxops.text.load.reading import one_line

_COMMIT = re.compile(r"[0-9a-f]{40}")

# By the name of the client's error. Most specific first: a gated model counts as not found too.
_ADVICE = {
    "GatedRepoError": (
        "it is gated. Ask for access on its Hub page, then run `hf auth login` or set HF_TOKEN"
    ),
    "RepositoryNotFoundError": (
        "the Hub shows no such model. If it is private, run `hf auth login` or set HF_TOKEN"
    ),
    "RevisionNotFoundError": "the Hub has no such branch, tag or commit of it",
}


@dataclasses.dataclass
class Repository:
    """A model on the Hub. A file counts as absent only if the Hub says that it is.

    Loading without a file that merely could not be fetched would give a tokenizer with different
    special tokens and a different fingerprint.
    """

    name: str
    revision: str | None
    subfolder: str = ""
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False

    def __post_init__(self) -> None:
        cache = Path(os.path.expanduser(self.cache_dir or constants.HF_HUB_CACHE))
        self._folder = cache / "--".join(["models", *self.name.split("/")])
        self._why_offline = None  # Why only the cache is used, if it is.
        if self.local_files_only or constants.HF_HUB_OFFLINE:
            option = "local_files_only" if self.local_files_only else "HF_HUB_OFFLINE"
            self._why_offline = f"{option} is set"
        self._unchecked: list[str] = []  # Files that the cache alone says nothing of.
        self._has_answered = False
        self._main_file = ""

    def first_of(self, files: Sequence[str]) -> Path:
        """The first of `files` that exists. Files fetched afterwards come from the same commit."""
        for file in files:
            if path := self._fetch(file):
                self.revision = path.parents[len(self._path_of(file).parts) - 1].name
                self._main_file = file
                return path
        if self._unchecked:
            raise self._failure(f"it is not in the Hub's cache, and {self._why_offline}")
        where = f" in {self.subfolder!r}" if self.subfolder else ""
        raise self._failure(f"the Hub has no {' or '.join(files)} for it{where}")

    def sibling(self, file: str) -> Path | None:
        return self._fetch(file)

    def rare_sibling(self, file: str) -> Path | None:
        """A file that most tokenizers do without, so that a cache may well say nothing of it.

        If all else is cached and nothing can be fetched, that is a warning and not an error.
        """
        if not self._is_known(file):
            self._check_hub()
        return self._fetch(file)

    def templates_in(self, folder: str) -> list[str]:
        """The `.jinja` files in a folder, by their paths from `subfolder`. They are all fetched."""
        if not (is_listed := self._note(folder).exists()):
            self._check_hub()
        if not is_listed and not self._why_offline:
            try:
                api = huggingface_hub.HfApi()
                path = str(self._path_of(folder))
                entries = list(api.list_repo_tree(self.name, path, revision=self.revision))
            except Exception as error:  # Some mirrors cannot list. `transformers` goes on too.
                entries = []
                if _status(error) == 404:
                    self._write_note(folder)
            for entry in entries:
                if entry.path.endswith(".jinja"):
                    self._fetch(f"{folder}/{PurePosixPath(entry.path).name}")
            if entries:
                self._write_note(folder)
        return [f"{folder}/{path.name}" for path in self._cached(folder).glob("*.jinja")]

    def warn_of_unchecked(self) -> None:
        """Warn of the files so far that may exist, yet could not be looked for."""
        if self._unchecked:
            warnings.warn(
                f"{self._why_offline}, and the cache does not say whether {self.name!r} has a "
                f"{' or a '.join(self._unchecked)}. It loads without, which can change its special "
                "tokens and its fingerprint. Load it once online to be sure.",
                stacklevel=1,
            )

    def _check_hub(self) -> None:
        """Keep to the cache if nothing can be fetched. The client would retry for half a minute."""
        if self._why_offline or self._has_answered:
            return
        if not os.access(self._folder, os.W_OK):
            self._why_offline = "the Hub's cache is read-only"
            return
        path = str(self._path_of(self._main_file))
        try:
            url = huggingface_hub.hf_hub_url(self.name, path, revision=self.revision)
            huggingface_hub.get_hf_file_metadata(url)
            self._has_answered = True
        except Exception as error:  # Such as for a gated model, on a machine with no login.
            self._why_offline = f"the Hub cannot be reached ({type(error).__name__})"

    def _cached(self, file: str) -> Path:
        return self._folder / "snapshots" / self._commit() / self._path_of(file)

    def _is_known(self, file: str) -> bool:
        """Whether the cache has the file, or a record that there is none."""
        absent = self._folder / ".no_exist" / self._commit() / self._path_of(file)
        return any(path.is_file() for path in (self._cached(file), absent, self._note(file)))

    def _fetch(self, file: str) -> Path | None:
        cached, is_known = self._cached(file), self._is_known(file)
        may_have_moved = self.revision is not None and not _COMMIT.fullmatch(self.revision)
        if self._why_offline:
            self._unchecked += [] if is_known else [file]
        elif may_have_moved or not is_known:
            from huggingface_hub.errors import LocalEntryNotFoundError

            try:
                found = self._download(file)
                self._has_answered |= not is_known  # A known file may have come from the cache.
                return found
            except LocalEntryNotFoundError as error:
                if not is_known:  # No answer, or an HTTP error.
                    cause = error.__cause__ or error
                    raise self._fetch_failure(file, cause) from cause
        return cached if cached.is_file() else None

    def _download(self, file: str) -> Path | None:
        """The client retries, and takes a cached file if the Hub cannot be reached."""
        from huggingface_hub import errors

        try:
            found = huggingface_hub.hf_hub_download(
                self.name,
                str(self._path_of(file)),
                revision=self.revision,
                cache_dir=self._folder.parent,
            )
        except errors.HFValidationError as error:
            raise self._failure(f"it is not a name that the Hub allows. {error}") from None
        except errors.RemoteEntryNotFoundError:
            found = None
        except errors.LocalEntryNotFoundError as error:
            if _status(error.__cause__) != 404:
                raise
            found = None  # A mirror's plain 404.
        except Exception as error:  # Its HTTP client's errors have no base class of the Hub's.
            if isinstance(error, OSError) and error.errno:  # Such as a full disk.
                raise
            raise self._fetch_failure(file, error) from error
        if found is None and _COMMIT.fullmatch(self.revision or ""):
            self._write_note(file)
        return None if found is None else Path(found)

    def _commit(self) -> str:
        """The commit that the cache has for the revision, or else the revision itself."""
        revision = self.revision or "main"
        try:
            return (self._folder / "refs" / revision).read_text().strip()
        except (OSError, ValueError):
            return revision

    def _path_of(self, file: str) -> PurePosixPath:
        return PurePosixPath(self.subfolder, file)

    def _note(self, file: str) -> Path:
        """Exists if there is nothing more to fetch at this path.

        The client keeps no record of listings, nor of a 404 that does not name its commit.
        """
        return self._folder / ".no_exist" / self._commit() / ".jaxops" / self._path_of(file)

    def _write_note(self, file: str) -> None:
        with contextlib.suppress(OSError):  # A read-only cache only costs another request.
            self._note(file).parent.mkdir(parents=True, exist_ok=True)
            self._note(file).touch()

    def _fetch_failure(self, file: str, cause: BaseException) -> FileNotFoundError:
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        advice = next((text for kind, text in _ADVICE.items() if kind in kinds), None)
        detail = one_line(f"{type(cause).__name__}: {cause}")
        return self._failure(advice or f"its {file} could not be fetched from the Hub ({detail})")

    def _failure(self, reason: str) -> FileNotFoundError:
        at = "" if self.revision is None else f" at {self.revision!r}"
        return FileNotFoundError(f"{self.name!r}{at} is not a local path, and {reason}")


def _status(error: BaseException | None) -> int | None:
    from huggingface_hub.errors import HfHubHTTPError

    return error.response.status_code if isinstance(error, HfHubHTTPError) else None
