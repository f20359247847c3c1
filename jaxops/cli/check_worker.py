"""One line of `jaxops check`, as JSON. The arguments are `device`, or a kernel and a dtype."""

import json
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.cli.check_cases import CASES, Case
from jaxops.dispatch.choice import Declined
from jaxops.dispatch.timing import MOST_LINKS, chained, time_in_turns
from jaxops.dispatch.trial import relative_error

# A few roundings of each element. Products of float32 are taken in tf32, which rounds as float16.
_TOLERANCE = {"bfloat16": 4e-2, "float16": 6e-3, "float32": 1e-4}


def describe_device() -> dict[str, Any]:
    device = jax.local_devices()[0]
    platform = " ".join(device.client.platform_version.split())
    is_cuda = device.platform == "gpu" and "rocm" not in platform.lower()
    capability = device.compute_capability if is_cuda else None
    return {
        "gpu": is_cuda,
        "kind": device.device_kind,
        "capability": capability,
        "platform": platform,
    }


def check(case: Case, dtype: str, implementation: str) -> dict[str, Any]:
    """The cells of a row. The interpreter is not timed: its speed says nothing of a card's."""
    timed = implementation != "interpret"
    sizes = case.sizes if timed else case.small_sizes
    row = {"shape": "x".join(map(str, sizes.values()))}
    arrays = _random_operands(case, sizes, dtype)
    on_device = jax.device_put(arrays)

    links = MOST_LINKS if timed else 1

    def compiled(name: str) -> Any:
        chain = chained(lambda operands: case.function(**operands), links)
        with jaxops.use_implementation(name):
            return jax.jit(chain).lower(on_device).compile()

    try:
        kernel = compiled(implementation)
        result = kernel(on_device)[-1]
        wide = {k: v if v.dtype == bool else v.astype(np.float64) for k, v in arrays.items()}
        error = float(relative_error((result,), (case.reference(**wide).astype(np.float32),)))
        is_tf32 = dtype == "float32" and "weight" in arrays
        tolerance = _TOLERANCE["float16" if is_tf32 else dtype]
        row |= {"result": "ok", "error": f"{error:.1e}"}
        if not error <= tolerance:
            return row | {"result": "WRONG", "note": f"the error allowed is {tolerance:.0e}"}
        if timed:
            seconds = time_in_turns({"kernel us": kernel, "XLA us": compiled("xla")}, [on_device])
            row |= {name: f"{value / links * 1e6:.1f}" for name, value in seconds.items()}
        return row
    except Declined as refusal:
        return row | {"result": "declined", "note": refusal.reason}
    except Exception as failure:
        return row | {"result": "FAILED", "note": f"{type(failure).__name__}: {failure}"}


def _random_operands(case: Case, sizes: dict[str, int], dtype: str) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)

    def operand(name: str, axes: str) -> np.ndarray:
        values = generator.standard_normal([sizes[axis] for axis in axes], np.float32)
        if name == "mask":
            return values < 1
        return (values / sizes["k"] ** 0.5 if name == "weight" else values).astype(jnp.dtype(dtype))

    return {name: operand(name, axes) for name, axes in case.operands.items()}


def main(arguments: list[str]) -> None:
    device = describe_device()
    if arguments == ["device"]:
        print(json.dumps(device))
    else:
        name, dtype = arguments
        print(json.dumps(check(CASES[name], dtype, "pallas" if device["gpu"] else "interpret")))


if __name__ == "__main__":
    main(sys.argv[1:])
