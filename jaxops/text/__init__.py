"""An exact tokenizer made of pure JAX functions. Only the names listed here are public."""

from jaxops.text.decode import decode
from jaxops.text.encode import encode
from jaxops.text.generation import Constraint, StopStrings, constrain, stop_at
from jaxops.text.host.chat import ChatEncoding, ConversationError, render_chat, tokenize_chat
from jaxops.text.host.detokenize import detokenize
from jaxops.text.host.stream_decoder import StreamDecoder
from jaxops.text.host.strings import from_strings, to_strings
from jaxops.text.host.tokenize import tokenize, tokenize_ragged
from jaxops.text.host.warm_up import warm_up
from jaxops.text.load.api import load_tokenizer
from jaxops.text.tokenizer import Tokenizer
from jaxops.text.types import Encoding, TextBatch

__all__ = [
    "ChatEncoding",
    "Constraint",
    "ConversationError",
    "Encoding",
    "StopStrings",
    "StreamDecoder",
    "TextBatch",
    "Tokenizer",
    "constrain",
    "decode",
    "detokenize",
    "encode",
    "from_strings",
    "load_tokenizer",
    "render_chat",
    "stop_at",
    "to_strings",
    "tokenize",
    "tokenize_chat",
    "tokenize_ragged",
    "warm_up",
]
