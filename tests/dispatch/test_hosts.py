"""`tune` in a job of several processes."""

import socket

from jaxops.dispatch.autotuning.hosts import merge
from jaxops.dispatch.autotuning.trial import Trial
from tests.devices.described import output_of, start_python


def test_two_processes_agree_after_tune(cache_folder):
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    arguments = ("-m", "tests.dispatch.two_processes", port)
    processes = [
        start_python(*arguments, index, JAXOPS_CACHE_DIR=f"{cache_folder}/{index}")
        for index in range(2)
    ]
    try:
        first, second = (
            [line for line in output_of(process).splitlines() if "fastest in autotuning" in line]
            for process in processes
        )
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert first == second
    assert len(first) == 2
    assert all("rival took 4000000.0 us" in line for line in first)


def test_a_candidate_must_pass_on_every_host_and_is_as_slow_as_on_the_slowest():
    merged = merge(
        {
            0: Trial({"xla": 4.0, "a": 1.0, "b": 3.0, "c": 1.0, "d": 1.0, "e": 1.0}),
            1: Trial({"xla": 5.0, "a": 6.0, "b": 2.0}, {"c": "is wrong"}, {"d": "failed"}),
        }
    )
    assert merged == Trial(
        {"xla": 5.0, "a": 6.0, "b": 3.0},
        {"c": "is wrong (in process 1)"},
        {"d": "failed (in process 1)", "e": "is not supported in every process"},
    )


def test_a_host_without_room_for_the_trial_leaves_the_candidates_untried():
    merged = merge({0: Trial({"xla": 2.0, "a": 1.0}), 1: Trial(interruption="needs 9 MiB")})
    assert merged == Trial(interruption="needs 9 MiB (in process 1)")
