"""An exact tokenizer made of pure JAX functions. Only the names listed here are public."""

from jaxops.text.batch import TextBatch, from_strings, to_strings
from jaxops.text.decoder import decode
from jaxops.text.detokenizer import detokenize
from jaxops.text.encoder import encode
from jaxops.text.encoding import Encoding
from jaxops.text.loading import load_tokenizer
from jaxops.text.strings import tokenize, tokenize_ragged
from jaxops.text.tokenizer import Tokenizer

__all__ = [
    "Encoding",
    "TextBatch",
    "Tokenizer",
    "decode",
    "detokenize",
    "encode",
    "from_strings",
    "load_tokenizer",
    "to_strings",
    "tokenize",
    "tokenize_ragged",
]
