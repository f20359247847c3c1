"""Text files in, token shards out, and reading them back. Only the names here are public."""

from jaxops.corpus.reader import Corpus, Verification
from jaxops.corpus.tokenizing import Summary, tokenize_files

__all__ = ["Corpus", "Summary", "Verification", "tokenize_files"]
