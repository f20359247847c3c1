"""Save a tokenizer and a model as one `jax.export` artifact: UTF-8 bytes in, embeddings out.

python examples/export.py minilm.jax
python examples/run_exported.py minilm.jax "How do I reset my password?" "It rains."

The second command needs only JAX and `flatbuffers`, which `jax.export` stores artifacts with.
"""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import minilm

from jaxops import text


def export(
    tokenizer: text.Tokenizer, model: minilm.Model, width: int, platforms: Sequence[str] | None
) -> jax.export.Exported:
    """From `uint8[batch, width]` and `int32[batch]` lengths to a dict of arrays, for any batch.

    The tables and weights become constants of the artifact. Only arrays and a dict cross its
    boundary, since a class of jaxops could not be rebuilt where jaxops is not installed.
    """

    @jax.jit
    def embed(data: jax.Array, lengths: jax.Array) -> dict[str, jax.Array]:
        max_length = min(width + 2, minilm.MAX_LENGTH)
        tokens = text.encode(tokenizer, text.TextBatch(data, lengths), max_length=max_length)
        with jax.default_matmul_precision("highest"):  # A GPU would round float32 to tf32.
            embeddings = minilm.embed(model, tokens.ids, tokens.mask)
        return {"embeddings": embeddings, "truncated": tokens.truncated, "valid": tokens.valid}

    (batch,) = jax.export.symbolic_shape("batch")
    return jax.export.export(embed, platforms=platforms)(
        jax.ShapeDtypeStruct((batch, width), jnp.uint8), jax.ShapeDtypeStruct((batch,), jnp.int32)
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("artifact", type=Path, help="the file to write")
    parser.add_argument("--width", type=int, default=256, help="bytes in a row (default: 256)")
    parser.add_argument(
        "--platform",
        action="append",
        choices=["cpu", "cuda", "rocm", "tpu"],
        help="where it will run; give it again for several (default: this machine's)",
    )
    args = parser.parse_args(argv)
    if args.width < 1:
        parser.error(f"--width must be positive, but it is {args.width}")
    if not args.artifact.parent.is_dir():
        parser.error(f"there is no folder {args.artifact.parent}")
    if importlib.util.find_spec("flatbuffers") is None:
        sys.exit(f"{parser.prog}: saving needs the export extra: pip install 'jaxops[export]'")
    try:
        tokenizer, model = text.load_tokenizer(minilm.NAME), minilm.load()
        platforms = args.platform and sorted(set(args.platform))
        exported = export(tokenizer, model, args.width, platforms)
        size = args.artifact.write_bytes(exported.serialize())
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {str(error).splitlines()[0]}")
    inputs, where = " and ".join(map(str, exported.in_avals)), ", ".join(exported.platforms)
    print(f"{args.artifact}: {size / 1e6:.0f} MB, takes {inputs}, runs on {where}")


if __name__ == "__main__":
    main()
