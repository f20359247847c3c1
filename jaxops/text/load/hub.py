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

# Most specific first: to `huggingface_hub` a gated repository is one that was not found.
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
    """A file counts as absent only if the Hub says so.

    To go on without one that could not be fetched would give a tokenizer with other special tokens
    and another fingerprint.
    """

    name: str
    revision: str | None
    _unknown: list[str] = dataclasses.field(default_factory=list)  # For want of a network.

    def __post_init__(self) -> None:
        try:
            validate_repo_id(self.name)
        except errors.HFValidationError as error:
            raise self._failure(f"it is not a name that the Hub allows. {error}") from None

    def first_of(self, files: Sequence[str]) -> Path:
        """The first of `files` that is there. Later ones then come from its commit."""
        for file in files:
            if path := self._fetch(file):
                self.revision = path.parent.name
                self._warn_of_unknown()
                return path
        if self._unknown:
            raise self._failure("it is not in the Hub's cache, and HF_HUB_OFFLINE is set")
        raise self._failure(f"the Hub has no {' or '.join(files)} for it")

    def sibling(self, file: str) -> Path | None:
        path = self._fetch(file)
        self._warn_of_unknown()
        return path

    def _fetch(self, file: str) -> Path | None:
        # A path, or the mark of a file that the Hub has said is not there, or None.
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        may_have_moved = self.revision is not None and not _COMMIT.fullmatch(self.revision)
        if cached is None or may_have_moved:
            try:  # It retries, and takes a cached file if the Hub cannot be reached.
                return Path(
                    huggingface_hub.hf_hub_download(self.name, file, revision=self.revision)
                )
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError as error:  # No answer, or one that is no file.
                if _status(cause := error.__cause__ or error) == 404:  # As a mirror may say it.
                    return None
                if cached is None and not isinstance(cause, errors.OfflineModeIsEnabled):
                    raise self._not_given(file, cause) from error
                if cached is None:
                    self._unknown.append(file)
            except Exception as error:  # Its HTTP client's errors share no base with its own.
                if isinstance(error, OSError) and error.errno:  # Such as a full disk.
                    raise
                raise self._not_given(file, error) from error
        return Path(cached) if isinstance(cached, str) else None

    def _not_given(self, file: str, cause: BaseException) -> FileNotFoundError:
        advice = next((text for kind, text in _ADVICE.items() if isinstance(cause, kind)), None)
        detail = one_line(f"{type(cause).__name__}: {cause}")
        return self._failure(advice or f"its {file} could not be fetched from the Hub ({detail})")

    def _failure(self, reason: str) -> FileNotFoundError:
        at = "" if self.revision is None else f" at {self.revision!r}"
        return FileNotFoundError(f"{self.name!r}{at} is not a local path, and {reason}")

    def _warn_of_unknown(self) -> None:
        if self._unknown:
            warnings.warn(
                f"HF_HUB_OFFLINE is set, and the cache does not say whether {self.name!r} has a "
                f"{' or a '.join(self._unknown)}. It loads without, which can change its special "
                "tokens and its fingerprint. Load it once online to be sure.",
                stacklevel=1,
            )
            self._unknown.clear()


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
