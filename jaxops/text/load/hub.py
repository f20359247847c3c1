"""A tokenizer's files on the Hugging Face Hub, all from one commit."""

import dataclasses
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id

from jaxops.text.load.reading import one_line

_COMMIT = re.compile(r"[0-9a-f]{40}")

# Most specific first: `GatedRepoError` is a subclass of `RepositoryNotFoundError`.
_ADVICE = {
    errors.GatedRepoError: (
        "it is gated. Ask for access on its Hub page, then run `hf auth login` or set HF_TOKEN"
    ),
    errors.RepositoryNotFoundError: (
        "the Hub shows no such model. If it is private, run `hf auth login` or set HF_TOKEN"
    ),
    errors.RevisionNotFoundError: "the Hub has no such branch, tag or commit of it",
}


@dataclasses.dataclass
class Repository:
    """A model on the Hub. A file counts as absent only if the Hub says that it is.

    Loading without a file that merely could not be fetched would give a tokenizer with different
    special tokens and a different fingerprint.
    """

    name: str
    revision: str | None
    # Files that are not in the cache, and could not be looked for because HF_HUB_OFFLINE is set.
    _unchecked: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        try:
            validate_repo_id(self.name)
        except errors.HFValidationError as error:
            raise self._failure(f"it is not a name that the Hub allows. {error}") from None

    def first_of(self, files: Sequence[str]) -> Path:
        """The first of `files` that exists. Files fetched afterwards come from the same commit."""
        for file in files:
            if path := self._fetch(file):
                self.revision = path.parent.name
                self._warn_of_unchecked()
                return path
        if self._unchecked:
            raise self._failure("it is not in the Hub's cache, and HF_HUB_OFFLINE is set")
        raise self._failure(f"the Hub has no {' or '.join(files)} for it")

    def sibling(self, file: str) -> Path | None:
        path = self._fetch(file)
        self._warn_of_unchecked()
        return path

    def _fetch(self, file: str) -> Path | None:
        # A path; a sentinel if the Hub has said that there is no such file; or None if unknown.
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        may_have_moved = self.revision is not None and not _COMMIT.fullmatch(self.revision)
        if cached is None or may_have_moved:
            try:  # It retries, and takes a cached file if the Hub cannot be reached.
                return Path(
                    huggingface_hub.hf_hub_download(self.name, file, revision=self.revision)
                )
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError as error:  # No answer, or an HTTP error.
                if _status(cause := error.__cause__ or error) == 404:  # A mirror's plain 404.
                    return None
                if cached is None and not isinstance(cause, errors.OfflineModeIsEnabled):
                    raise self._fetch_failure(file, cause) from error
                if cached is None:
                    self._unchecked.append(file)
            except Exception as error:  # Its HTTP client's errors have no base class of the Hub's.
                if isinstance(error, OSError) and error.errno:  # Such as a full disk.
                    raise
                raise self._fetch_failure(file, error) from error
        return Path(cached) if isinstance(cached, str) else None

    def _fetch_failure(self, file: str, cause: BaseException) -> FileNotFoundError:
        advice = next((text for kind, text in _ADVICE.items() if isinstance(cause, kind)), None)
        detail = one_line(f"{type(cause).__name__}: {cause}")
        return self._failure(advice or f"its {file} could not be fetched from the Hub ({detail})")

    def _failure(self, reason: str) -> FileNotFoundError:
        at = "" if self.revision is None else f" at {self.revision!r}"
        return FileNotFoundError(f"{self.name!r}{at} is not a local path, and {reason}")

    def _warn_of_unchecked(self) -> None:
        if self._unchecked:
            warnings.warn(
                f"HF_HUB_OFFLINE is set, and the cache does not say whether {self.name!r} has a "
                f"{' or a '.join(self._unchecked)}. It loads without, which can change its special "
                "tokens and its fingerprint. Load it once online to be sure.",
                stacklevel=1,
            )
            self._unchecked.clear()


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
