"""The work of `jaxops.tune`: autotuning the calls that a lowering has logged."""

from dataclasses import replace

import jax

from jaxops.dispatch.autotuning import hosts
from jaxops.dispatch.autotuning.choice import choose, request_for
from jaxops.dispatch.lowering import Decision, Log

# Part of the jit cache's key. Incrementing it makes every jitted function choose its kernels again.
_tuning_generation = jax.make_user_context(0)


def tune_logged_calls(log: Log) -> None:
    """Autotune the calls in `log`, and update its decisions with the results."""
    made = [decision for decisions in log.decisions.values() for decision in decisions]
    requests = [request_for(each.call, each.types, each.target) for each in made]
    if any(requests) and hosts.run(list(dict.fromkeys(filter(None, requests)))):
        _tuning_generation.set_global(_tuning_generation.get_global() + 1)

    def choose_again(decision: Decision) -> Decision:
        choice = choose(decision.call, decision.types, decision.target, measure=False)
        return replace(decision, choice=choice or decision.choice)

    for decisions in log.decisions.values():
        decisions[:] = map(choose_again, decisions)
