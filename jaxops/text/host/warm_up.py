"""`warm_up`: compiling what `tokenize` will need, before it is called."""

import inspect
from typing import Any

from jaxops import _checks
from jaxops.text.host.chunks import prepare_programs
from jaxops.text.host.tokenize import checked_device, tokenize
from jaxops.text.tokenizer import Tokenizer, check_tokenizer


def warm_up(tokenizer: Tokenizer, max_bytes: int = 100_000, **options: Any) -> None:
    """Compile now, or load from the cache, so that `tokenize` and `tokenize_ragged` need not.

    Args:
        tokenizer: from `load_tokenizer`.
        max_bytes: the most UTF-8 that one call will get, with one more byte for each string. On a
            CPU the default also covers larger calls without `batch_size`, as long as no string is
            larger. Text that normalizing more than triples can still need another program.
        options: the keywords that `tokenize` will get. `split_special_tokens`, `return_offsets` and
            `device` each select other programs, so call this once for each combination in use.
    """
    check_tokenizer("warm_up", tokenizer)
    max_bytes = _checks.byte_count("warm_up", "max_bytes", max_bytes)
    parameters = inspect.signature(tokenize).parameters.values()
    keywords = [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]
    for name in options:
        if name not in keywords:
            rule = f"be a keyword of tokenize: {', '.join(keywords)}"
            raise TypeError(_checks.message("warm_up", name, "is unknown", rule))
    device = checked_device("warm_up", options.get("device"))
    # This checks the options, so that a mistake in them shows now and not at the first request.
    tokenize(tokenizer, [], [] if options.get("truncation") == "only_second" else None, **options)
    prepare_programs(
        tokenizer._pipeline,
        device,
        max_bytes,
        split_special_tokens=bool(options.get("split_special_tokens")),
        offsets=bool(options.get("return_offsets")),
    )
