"""Wrap a few lines of PTX in a kernel, and execute it."""

import numpy as np

from tests import absent_gpu
from tests.emulator import Buffer, Launch, buffer_address, execute, parse

KERNEL = """
.version 8.8
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 smem[];
.visible .entry snippet(.param .u64 in_, .param .u64 out_, .param .align 64 .b8 map_[128])
{{
  .reg .pred %p<8>, first, is_leader;
  .reg .b16 %h<8>;
  .reg .b32 %r<32>, tid, rank, own_smem;
  .reg .b64 %d<8>, in, out, own_in, own_out, map;
  mov.u32 tid, %tid.x;
  mov.u32 rank, %ctaid.x;
  setp.eq.u32 first, tid, 0;
  ld.param.u64 in, [in_];
  ld.param.u64 out, [out_];
  mov.u64 map, map_;
  cvta.param.u64 map, map;
  mad.wide.u32 own_in, tid, {stride}, in;
  mad.wide.u32 own_out, tid, {stride}, out;
  mov.u32 own_smem, smem;
  mad.lo.u32 own_smem, tid, {stride}, own_smem;
  {body}
  ret;
}}
"""
IN, OUT = buffer_address(0), buffer_address(1)
SMEM = 1024  # The address of `smem`.
THREAD = np.arange(128)
BARRIER = "[smem+16384]"


def initialise_barrier(arrivals):
    return f"@first mbarrier.init.shared.b64 {BARRIER}, {arrivals}; bar.sync 0;"


def wait_for_phase(parity):
    return f"""{{
      .reg .pred done;
      AGAIN: mbarrier.try_wait.parity.shared.b64 done, {BARRIER}, {parity};
      @!done bra AGAIN;
    }}"""


def run_buffers(
    body, data=(0,), shape=(128,), dtype=np.uint32, *, stride=4, map=None, seed=0, **launch
):
    """The operand `in`, which holds `data`, and the result `out`, after `body`.

    `own_in`, `own_out` and `own_smem` point `stride` bytes further for each thread. Where ptxas is
    installed, it confirms that the snippet is valid PTX.
    """
    ptx = KERNEL.format(body=body, stride=stride, target=launch.pop("target", "sm_90a"))
    if absent_gpu.why_no_cross_compiler() is None:
        absent_gpu.assemble(ptx)
    buffers = [Buffer.holding(np.asarray(data)), Buffer(shape, dtype)]
    pointers = (address.to_bytes(8, "little") for address in (IN, OUT))
    parameters = (*pointers, map.to_bytes() if map else bytes(128))
    execute(parse(ptx), Launch(parameters, shared_bytes=16384 + 16, **launch), buffers, seed)
    return buffers


def run(*args, **options):
    return run_buffers(*args, **options)[1].array
