"""Text files in, token shards out, and reading them back. Only the names here are public."""

from jaxops.corpus.reader import Corpus
from jaxops.corpus.tokenizing import tokenize_files

__all__ = ["Corpus", "tokenize_files"]
