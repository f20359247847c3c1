"""Every candidate that autotuning could choose for a case: listed, checked and timed."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import get_default_device
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

import jaxops
from jaxops import _jax_compat
from jaxops.cli.check.runner import Outcome
from jaxops.dispatch import Call, Implementation, Kernel, Results
from jaxops.dispatch.autotuning.accuracy import relative_error
from jaxops.dispatch.autotuning.choice import UnsupportedCall
from jaxops.dispatch.autotuning.timing import CHAIN_LENGTH, Workload
from jaxops.dispatch.call import shape_of
from jaxops.dispatch.interpreter import interpreted
from jaxops.ops.check_case import Arrays, CheckCase

XLA = "xla"

# A few roundings, and less than 3%. Products of float32 are taken in tf32, which rounds as float16.
_TOLERANCE = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 1e-4}
# A call with less to move and to multiply takes under 0.1 ms on an H100, and is timed in a chain.
_SHORT_BYTES, _SHORT_FLOPS = 300e6, 6e10
_ROUNDS = 15

Function = Callable[..., Results]


@dataclass(frozen=True)
class KernelTask:
    """A `Task` for one case. What it times is the case's op alone, without a forward pass.

    Attributes:
        kernel: names the tasks that share a process.
        interpret: run the candidates in the interpreter.
    """

    kernel: str
    case: CheckCase
    dtype: str
    interpret: bool = False
    is_timed: bool = False
    _compiled: dict[str, jax.stages.Compiled] = field(
        default_factory=dict, init=False, compare=False
    )

    @property
    def key(self) -> tuple[str, str]:
        return self.kernel, self.case.label

    @property
    def call(self) -> Call:
        return self._path[-1][1].params["call"]

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        """Of the op's own operands."""
        return [shape_of(variable.aval) for variable in self._path[-1][1].invars]

    @property
    def bytes(self) -> int:
        """The least that the op moves through memory."""
        variables = (*self._path[-1][1].invars, *self._path[-1][1].outvars)
        types = (shape_of(each.aval) for each in variables)
        return sum(each.size * each.dtype.itemsize for each in types)

    @property
    def chain_length(self) -> int:
        """How many calls go in one program. It is estimated, since compiling precedes timing."""
        is_short = self.bytes < _SHORT_BYTES and self.case.flops < _SHORT_FLOPS
        return CHAIN_LENGTH if self.is_timed and is_short and not self.interpret else 1

    @property
    def tolerance(self) -> float:
        is_tf32 = self.dtype == "float32" and self.case.flops > 0
        return _TOLERANCE["float16" if is_tf32 else self.dtype]

    @functools.cached_property
    def functions(self) -> dict[str, Function | str]:
        """Each candidate as a function of the op's operands, or why its kernel declines."""
        found: dict[str, Function | str] = {}
        device = None if self.interpret else get_default_device()
        for kernel in self.call.op.kernels:
            if refusal := self._why_declined(kernel, device):
                found[kernel.name] = refusal
                continue
            make = functools.partial(interpreted, self.call) if self.interpret else self.call.kernel
            for config in self.call.candidates(kernel, device, self.types):
                found[f"{kernel.name} {config}"] = make(kernel, config)
        return found

    def baselines(self) -> dict[str, Function]:
        """What the candidates are timed beside."""
        return {XLA: self.call.xla}

    def candidates(self) -> dict[str, str | None]:
        return {name: f if isinstance(f, str) else None for name, f in self.functions.items()}

    def compile(self, name: str) -> None:
        if name not in self._compiled:
            function = (self.functions | self.baselines())[name]
            assert callable(function)
            self._compiled[name] = self._workload.lower(function).compile()
        if len(self._compiled) == 1:  # So that `check` has little to do but launch.
            relative_error(tuple(x.astype(self.dtype) for x in self._expected), self._expected)

    def check(self, name: str) -> Outcome:
        error = self._error(name, self._error_from_float64)
        if error <= self.tolerance:
            return Outcome("ok", figures={"error": error})
        return Outcome("WRONG", f"the error allowed is {self.tolerance:.0e}", {"error": error})

    def time(self, names: Sequence[str]) -> Outcome:
        """XLA is compiled only now, since it times kernels of its own to choose among them."""
        for name in (*self.baselines(), *names):
            self.compile(name)
        expected = self._workload.program(self._compiled[XLA])()
        errors = {XLA: self._error_from_float64(expected)}
        # Float64 covered only a sample, so compare the rest with XLA. XLA has rounding errors of
        # its own, so half of the difference counts.
        if self.case.sampled:
            from_xla = functools.partial(relative_error, expected=expected)
            errors |= {name: self._error(name, from_xla) / 2 for name in names}
        wrong = [name for name, error in errors.items() if not error <= self.tolerance]

        timed = [*self.baselines(), *(name for name in names if name not in wrong)]
        programs = {name: self._workload.program(self._compiled[name]) for name in timed}
        seconds = self._workload.seconds(programs, rounds=1 if self.interpret else _ROUNDS)
        figures = {"seconds": seconds, "errors": errors, "bytes": self.bytes}
        notes = (
            f"{name} differs from {'float64' if name == XLA else 'XLA'} by {errors[name]:.1e}"
            for name in wrong
        )
        return Outcome("WRONG" if wrong else "ok", "; ".join(notes), figures)

    def _error_from_float64(self, results: Results) -> float:
        pairs = zip(results, self.case.results, strict=True)
        sampled = tuple(self.case.sample(np.asarray(result), axes) for result, axes in pairs)
        return float(relative_error(sampled, self._expected))

    def _error(self, name: str, measure: Callable[[Results], float | jax.Array]) -> float:
        chain = self._compiled[name](*[self.operands] * self.chain_length)
        error = float(measure(chain[-1]))
        jax.block_until_ready(_overwritten(chain))
        return error

    def _why_declined(self, kernel: Kernel, device: jax.Device | None) -> str | None:
        if self.interpret and kernel is self.call.op.kernel_for("interpret"):
            try:  # An op may know that this JAX's interpreter cannot run its kernel.
                self._trace("interpret")
            except UnsupportedCall as refusal:
                return refusal.reason
        return self.call.why_unsupported(kernel, device, self.types)

    def _trace(self, implementation: Implementation) -> ClosedJaxpr:
        with jaxops.use_implementation(implementation):
            trace = jax.make_jaxpr(lambda operands: self.case.function(**operands))
            return trace(self.case.types(self.dtype))

    @functools.cached_property
    def _path(self) -> list[tuple[Jaxpr, JaxprEqn]]:
        traced = self._trace("xla")
        assert not traced.consts
        (path,) = _paths_to(self.case.op, traced.jaxpr)
        return path

    @functools.cached_property
    def _inputs(self) -> Arrays:
        return self.case.random_operands(self.dtype)

    @functools.cached_property
    def operands(self) -> list[jax.Array]:
        """The op's own. For a backward op, XLA computes what the forward pass saves."""
        compute = jax.jit(functools.partial(_operands_at, self._path))
        return compute(jax.tree.leaves(self._inputs))

    @functools.cached_property
    def _expected(self) -> tuple[np.ndarray, ...]:
        saved = {name: np.asarray(self.call.named(self.operands)[name]) for name in self.case.saved}
        return self.case.expected(self._inputs | saved)

    @functools.cached_property
    def _workload(self) -> Workload:
        """The operands for timing, with weights that are not in L2.

        `Workload.of` would time a function to choose the chain's length. Other workers are using
        the card at this point, so it gets an empty function, and the length is set here.
        """
        weights = self.call.weight_positions if self.is_timed else ()
        cold = Workload.of(lambda *_: (), self.operands, get_default_device(), weights=weights)
        return replace(cold, chain_length=self.chain_length)


@functools.partial(jax.jit, donate_argnums=0)
def _overwritten(results: list[Results]) -> list[Results]:
    """Fill their memory with NaN. A kernel that skips a tile could otherwise reuse it and pass."""
    return jax.tree.map(lambda each: each * jnp.nan, results)


def _paths_to(op: str, jaxpr: Jaxpr) -> Iterator[list[tuple[Jaxpr, JaxprEqn]]]:
    """For each call of `op`, the jaxprs and the equations in them that lead to it."""
    for equation in jaxpr.eqns:
        call = equation.params.get("call")
        if isinstance(call, Call) and call.op.name == op:
            yield [(jaxpr, equation)]
        for inner in jaxprs_in_params(equation.params):
            yield from ([(jaxpr, equation), *rest] for rest in _paths_to(op, inner))


def _operands_at(path: list[tuple[Jaxpr, JaxprEqn]], values: list[jax.Array]) -> list[jax.Array]:
    """The operands of the last equation in `path`, computed from the outermost jaxpr's inputs.

    Each earlier equation is a `jit` or `checkpoint`, whose operands are its jaxpr's inputs.
    """
    for jaxpr, equation in path:
        values = jax.core.eval_jaxpr(_jax_compat.jaxpr_up_to(jaxpr, equation), [], *values)
    return values
