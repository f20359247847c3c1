"""Check that an installed jaxops works with only its runtime dependencies. Run it with `-I`."""

import sys
from importlib import resources

import jax.numpy as jnp

import jaxops
from jaxops import text

assert jaxops.__file__.startswith(sys.prefix), f"{jaxops.__file__} is not the installed package"
assert resources.files("jaxops").joinpath("py.typed").is_file()
assert jaxops.softmax(jnp.zeros(4)).tolist() == [0.25] * 4
tokenizer = text.load_tokenizer("google-bert/bert-base-uncased")
assert text.tokenize(tokenizer, ["Héllo"]).ids.tolist() == [[101, 7592, 102]]
assert "tokenizers" not in sys.modules
print(f"jaxops works from {sys.prefix}")
