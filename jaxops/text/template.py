"""What a tokenizer's template puts around a text, for code that adds special tokens itself."""

from jaxops.text.tokenizer import Tokenizer


def leading_ids(tokenizer: Tokenizer) -> list[int]:
    """The special tokens before a single text, such as Llama's `<s>`. It compiles nothing."""
    parts = tokenizer._post_processor.single
    text = next(index for index, part in enumerate(parts) if part.sequence is not None)
    return [part.token for part in parts[:text] if part.token is not None]
