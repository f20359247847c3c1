"""A PTX emulator, in NumPy, that executes what Mosaic GPU compiles for a card.

`emulate(function, *args)` lowers a JAX function for a GPU that is not there, and computes it on the
CPU with each Mosaic kernel executed as its PTX. `execute` takes PTX itself.

Asynchronous work finishes as late as the PTX manual allows, and memory starts out as NaN. A
`Fault` is raised for what is undefined or hangs on a card. An instruction or a modifier that is
not modelled raises `Unsupported` when a thread reaches it.

| module | idea |
| --- | --- |
| `parsing` | PTX text to instructions and operands |
| `machine` | the state of a launch, a block and a warpgroup |
| `decoding` | from an instruction to the function that executes it |
| `scalar`, `warps` | arithmetic in one thread, and exchanges within a warp |
| `memory` | loads and stores |
| `barriers`, `copies` | named barriers and mbarriers; TMA, `cp.async` and remote stores |
| `tensor_cores` | `wgmma` and `mma` |
| `scheduler` | branches, and the order in which warpgroups run |
| `host_code`, `capture` | from a JAX function to each kernel's PTX and launch |

docs/contributing/kernels.md lists what this does not model. Emulated code has not run on a GPU.
"""

from tests.emulator.capture import Emulation, emulate
from tests.emulator.copies import TensorMap
from tests.emulator.errors import Fault, Unsupported
from tests.emulator.machine import Buffer, Launch, buffer_address
from tests.emulator.parsing import parse
from tests.emulator.scheduler import execute

__all__ = [
    "Buffer",
    "Emulation",
    "Fault",
    "Launch",
    "TensorMap",
    "Unsupported",
    "buffer_address",
    "emulate",
    "execute",
    "parse",
]
