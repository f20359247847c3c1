"""Every candidate of a kernel on seeded odd shapes, against float64: on the GPU, or as PTX.

The default suite takes a few seeds of each kernel, and JAXOPS_FULL_SWEEP=1 takes them all.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import jax
import pytest

from pallas_kernels import Gpu
from tests import absent_gpu
from tests.emulator import emulate
from tests.kernels.harness import real_gpu, run_compiled

IS_FULL = os.environ.get("JAXOPS_FULL_SWEEP") == "1"


@dataclass(frozen=True)
class Case:
    kernel: ModuleType
    operands: tuple
    options: dict[str, Any]
    check: Callable[[Any], None]  # Asserts that a result is right.
    # Few multiprocessors make a small call take the schedules and the loops of a large one.
    multiprocessors: int = 132
    named_operands: dict[str, Any] = field(default_factory=dict)
    may_spill: bool = False

    def candidates(self, compute_capability):
        gpu = Gpu(compute_capability, self.multiprocessors)
        arguments = self.named_operands | self.options | {"gpu": gpu}
        assert self.kernel.why_unsupported(*self.operands, **arguments) is None
        return self.kernel.candidates(*self.operands, **arguments)

    def run(self, config, operands, named_operands, **more):
        return self.kernel.run(*operands, **named_operands, **self.options, config=config, **more)


def seeds(count, *, by_default):
    return range(count) if IS_FULL else by_default


def check_every_candidate(case, card="h100", *, needs_hopper=False):
    """Returns a description of what was checked, and the number of candidates."""
    gpu = real_gpu()
    capability = gpu.compute_capability if gpu else absent_gpu.CARDS[card].compute_capability
    if needs_hopper and capability != (9, 0):
        pytest.skip(f"this kernel needs Hopper, and this card has {gpu}")
    configs = case.candidates(capability)
    assert configs
    where = f"run on {gpu}" if gpu else f"emulated for the {card.upper()}"
    for seed, config in enumerate(configs):
        call = functools.partial(case.run, config), case.operands, case.named_operands
        try:
            if gpu:
                case.check(run_compiled(*call))
                continue
            if getattr(config, "instruction", None) == "tcgen05":  # The emulator lacks it.
                where = f"interpreted and compiled for the {card.upper()}"
                case.check(jax.jit(functools.partial(call[0], interpret=True))(*call[1:]))
                reports = [absent_gpu.report(card, *call)]
            else:
                emulation = emulate(*call, card=card, seed=seed)
                case.check(emulation.result)
                reports = [launch.kernel.report for launch in emulation.launches]
            assert reports
            for report in reports:
                assert "for 'sm_{}{}".format(*capability) in report.mosaic_log
                assert case.may_spill or report.spill_bytes == 0
        except Exception as error:
            error.add_note(f"with {config}")
            raise
    return f"candidates of {case.kernel.__name__.partition('.')[2]} {where}", len(configs)
