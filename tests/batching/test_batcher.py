"""`DynamicBatcher`. Events decide what happens when; no test depends on the machine's speed."""

import asyncio
import concurrent.futures
import contextlib
import math
import os
import queue
import sys
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxops.batching import DynamicBatcher, pad
from jaxops.batching.serving import request_queue
from jaxops.batching.serving import stats as stats_module
from jaxops.batching.serving.results import ResultsChecker

TIMEOUT = 120  # Seconds after which a test has hung.


def double(items):
    for item in items:
        if item < 0:
            raise ValueError(item)
    return [2 * item for item in items]


@contextlib.contextmanager
def busy_batcher(**options):
    """A batcher that is stuck on item 0 until `release` is set, and the batches that `fn` got."""
    started, release, seen = threading.Event(), threading.Event(), []

    def fn(items):
        seen.append(items)
        started.set()
        release.wait(TIMEOUT)
        return double(items)

    with DynamicBatcher(fn, timeout_ms=0, **options) as batcher:
        try:
            running = batcher.submit(0)
            assert started.wait(TIMEOUT)
            assert not running.cancel()
            yield batcher, release, seen
        finally:
            release.set()
    assert running.result(0) == 0


def test_32_threads_each_get_their_own_answer_or_error():
    def caller(first):
        items = [-item if item % 97 == 1 else item for item in range(first, 20_000, 32)]
        for item, future in [(item, batcher.submit(item)) for item in items]:
            if item < 0:
                assert future.exception(TIMEOUT).args == (item,)
            else:
                assert future.result(TIMEOUT) == 2 * item

    with (
        DynamicBatcher(double, batch_sizes=[1, 8, 32], max_queue_size=100) as batcher,
        concurrent.futures.ThreadPoolExecutor(32) as pool,
    ):
        list(pool.map(caller, range(32)))
    assert (batcher.stats().items, batcher.stats().failed) == (20_000, 207)


def test_it_flushes_when_full_or_after_the_timeout_or_on_close():
    with DynamicBatcher(double, max_batch_size=2, timeout_ms=math.inf) as batcher:
        futures = [batcher.submit(item) for item in (1, 2, 3)]
        assert futures[1].result(TIMEOUT) == 4
        assert not futures[2].done()
    assert futures[2].result(0) == 6
    with DynamicBatcher(double, timeout_ms=1) as batcher:
        assert batcher.submit(1).result(TIMEOUT) == 2
    with pytest.raises(RuntimeError, match="closed"):
        batcher.submit(1)


def test_batches_and_their_halves_are_padded_and_counted():
    with busy_batcher(batch_sizes=[4, 2]) as (batcher, _, seen):
        assert batcher.stats().throughput is None
        futures = [batcher.submit(item) for item in (1, 2, -3, 4, 5, 6, 7)]
    assert seen == [[0, 0], [1, 2, -3, 4], [1, 2], [-3, 4], [-3, -3], [4, 4], [5, 6, 7, 7]]
    results = [future.result() for future in futures if not future.exception()]
    assert results == [2, 4, 8, 10, 12, 14]
    stats = batcher.stats()
    assert (stats.items, stats.failed, stats.batches, stats.fill) == (8, 1, 7, 14 / 18)
    assert 0 < stats.latency_p50_ms <= stats.latency_p95_ms <= stats.latency_p99_ms
    assert 0 < stats.throughput <= 8 / (stats.latency_p99_ms / 1e3)


@pytest.fixture
def clock(monkeypatch):
    """The batcher's time, in seconds. It stands still until a test sets `now`."""
    clock = SimpleNamespace(now=1000.0)
    for module in (request_queue, stats_module):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def percentiles(stats):
    return stats.latency_p50_ms, stats.latency_p95_ms, stats.latency_p99_ms


def test_percentiles_and_throughput_of_known_latencies(clock):
    def take_that_long(items):
        clock.now += sum(items) / 1000
        return items

    # Squares, so that the median is not the mean. Of 101 values, percentile p is the one at p.
    milliseconds = np.random.default_rng(0).permutation(101) ** 2
    with DynamicBatcher(take_that_long, max_batch_size=1) as batcher:
        assert percentiles(batcher.stats()) == (None, None, None)
        for item in milliseconds.tolist():
            batcher.submit(item).result(TIMEOUT)
    assert percentiles(batcher.stats()) == pytest.approx((50**2, 95**2, 99**2), rel=1e-9)
    assert batcher.stats().throughput == pytest.approx(101 / (milliseconds.sum() / 1000), rel=1e-9)


def test_percentiles_include_queueing_and_cover_the_last_10000_items(clock):
    count = 10_500
    with DynamicBatcher(double, max_batch_size=count + 1, timeout_ms=math.inf) as batcher:
        for item in range(count):  # One a second, and all are answered by `close`.
            batcher.submit(item)
            clock.now += 1
    # The last 10,000 waited from 1 to 10,000 seconds, so percentile p is 1 + 99.99 p seconds.
    expected = 5_000_500, 9_500_050, 9_900_010
    assert percentiles(batcher.stats()) == pytest.approx(expected, rel=1e-9)
    assert (batcher.stats().items, batcher.stats().throughput) == (count, 1)


def test_a_jitted_function_compiles_once_per_size():
    shapes = []
    negate = jax.jit(lambda x: shapes.append(x.shape) or -x)
    with DynamicBatcher(lambda items: negate(np.array(items)), batch_sizes=[4, 16]) as batcher:
        for count in range(1, 12):
            futures = [batcher.submit(item) for item in range(count)]
            assert [-future.result(TIMEOUT) for future in futures] == list(range(count))
    assert sorted(shapes) in ([(4,)], [(4,), (16,)])


@pytest.mark.parametrize(
    ("fn", "kind"),
    [
        (lambda items: [], ValueError),
        (lambda items: None, TypeError),
        (lambda items: {"a": items}, TypeError),
        (lambda items: pad([items]), TypeError),
        (lambda items: next(iter([])), RuntimeError),
        (lambda items: sys.exit(), SystemExit),
    ],
)
def test_a_broken_fn_fails_its_items_and_not_the_batcher(fn, kind):
    with DynamicBatcher(fn, timeout_ms=0) as batcher:
        for item in range(2):
            assert type(batcher.submit(item).exception(TIMEOUT)) is kind


def one_batch(fn, count, **options):
    with DynamicBatcher(fn, timeout_ms=math.inf, **options) as batcher:
        return [batcher.submit(item) for item in range(1, count + 1)]


@pytest.mark.parametrize(
    "layout", [list, tuple, np.stack, jax.numpy.stack, lambda outputs: np.stack(outputs).tolist()]
)
@pytest.mark.parametrize(
    ("count", "sizes"), [(8, None), (4, None), (4, [4]), (3, [4]), (1, [4]), (4, [4, 8])]
)
def test_four_outputs_are_never_mistaken_for_four_results(layout, count, sizes):
    def fn(items):
        return layout([np.array(items) * 10**power for power in range(4)])

    for future in one_batch(fn, count, batch_sizes=sizes):
        with pytest.raises(ValueError, match=r"`fn` returned 4 results.*zip"):
            future.result(0)


@pytest.mark.parametrize(
    "output",
    [
        lambda x: {"value": x},
        lambda x: list(map(str, x)),
        lambda x: 1e-9 * x,
        lambda x: np.stack([x, x, x]),
    ],
)
def test_two_outputs_of_any_kind_are_caught_with_a_single_batch_size(output):
    def fn(items):
        return [output(np.array(items)), output(-np.array(items))]

    kinds = [type(future.exception(0)) for future in one_batch(fn, 2, batch_sizes=[2])]
    assert kinds == [ValueError] * 2


def test_right_counts_at_two_sizes_need_no_extra_call():
    seen = []

    def pairs(items):
        seen.append(items)
        return [(item, -item) for item in items]

    checker = ResultsChecker(pairs, [])
    checker.results([1])
    assert checker.results([2, 3]) == [(2, -2), (3, -3)]
    assert seen == [[1], [2, 3]]


def test_halving_after_an_error_does_not_end_in_swapped_answers():
    def fn(items):
        if 1 in items:
            raise KeyError
        return [np.array(items), -np.array(items)]

    kinds = [type(future.exception(0)) for future in one_batch(fn, 4)]
    assert kinds == [KeyError, ValueError, ValueError, ValueError]


@pytest.mark.parametrize("sizes", [None, [4], [2, 4]])
def test_square_results_in_the_right_layout_cost_one_more_call(sizes):
    seen = []

    def fn(items):
        seen.append(len(items))
        return np.outer(items, [1, 10, 100, 1000]).squeeze()

    for item, future in enumerate(one_batch(fn, 12, max_batch_size=4, batch_sizes=sizes), 1):
        assert future.result(0).tolist() == [item, 10 * item, 100 * item, 1000 * item]
    assert seen == [4, sizes[0] if sizes else 1, 4, 4]


def test_nothing_that_a_caller_does_to_its_future_harms_the_others(caplog):
    def fn(items):
        futures[0].set_exception(TimeoutError())  # A watchdog, while the item runs.
        return double(items)

    with DynamicBatcher(fn, timeout_ms=math.inf) as batcher:
        futures = [batcher.submit(item) for item in range(4)]
        futures[1].set_result("while it waits")
        futures[2].add_done_callback(lambda _: sys.exit())
    assert [future.result(0) for future in futures[1:]] == ["while it waits", 4, 6]
    assert "SystemExit" in caplog.text


def test_a_callback_that_exits_does_not_stop_the_cancelling():
    with DynamicBatcher(double, timeout_ms=np.float32("inf")) as batcher:
        futures = [batcher.submit(item) for item in range(3)]
        futures[0].add_done_callback(lambda _: sys.exit())
        with pytest.raises(SystemExit):
            batcher.close(cancel_pending=True)
    assert not concurrent.futures.wait(futures, 0).not_done


def test_a_dead_thread_fails_running_waiting_and_later_items(monkeypatch):
    def out_of_memory(*args, **kwargs):
        raise MemoryError

    with busy_batcher(max_batch_size=1) as (batcher, release, _):
        first, *futures = [batcher.submit(item) for item in (1, 2, 3)]
        first.add_done_callback(
            lambda _: monkeypatch.setattr(stats_module.Recorder, "record_answers", out_of_memory)
        )
        release.set()
        for future in futures:
            with pytest.raises(RuntimeError, match="died of MemoryError"):
                future.result(TIMEOUT)
        with pytest.raises(RuntimeError, match="died of MemoryError"):
            batcher.submit(4)


def test_a_fork_is_refused_and_leaves_the_parents_items_alone(monkeypatch):
    with DynamicBatcher(double, timeout_ms=math.inf) as batcher:
        future = batcher.submit(1)
        with monkeypatch.context() as child:  # A real fork is unsafe once JAX has started.
            child.setattr(os, "getpid", lambda: -1)
            with pytest.raises(RuntimeError, match="forked"):
                batcher.submit(2)
            with pytest.raises(RuntimeError, match="forked"):
                asyncio.run(batcher.submit_async(2))
            batcher.close(cancel_pending=True)
    assert future.result(0) == 2


def test_the_queue_is_bounded_and_cancelling_frees_a_place():
    with busy_batcher(max_queue_size=2) as (batcher, _, seen):
        first, _ = batcher.submit(1), batcher.submit(2)
        for timeout in (0, 0.001):
            with pytest.raises(queue.Full, match="2 items"):
                batcher.submit(9, timeout=timeout)
        assert first.cancel()
        assert concurrent.futures.wait([first], 0).done == {first}
        batcher.submit(3, timeout=0)
    assert seen == [[0], [2, 3]]


def test_a_blocked_caller_continues_when_there_is_room():
    with concurrent.futures.ThreadPoolExecutor(1) as pool, busy_batcher(max_queue_size=1) as state:
        batcher, release, _ = state
        batcher.submit(1)
        blocked = pool.submit(batcher.submit, 2)
        assert not concurrent.futures.wait([blocked], 0.05).done
        release.set()
        assert blocked.result(TIMEOUT).result(TIMEOUT) == 4


def test_close_can_cancel_what_has_not_started():
    with busy_batcher() as (batcher, release, seen):
        pending = [batcher.submit(item) for item in (1, 2)]
        pending[-1].add_done_callback(lambda _: release.set())
        batcher.close(cancel_pending=True)
        assert all(future.cancelled() for future in pending)
        assert not concurrent.futures.wait(pending, 0).not_done
    assert seen == [[0]]


def test_a_callback_may_submit_and_close():
    later = []

    def callback(_):
        later.extend(batcher.submit(item) for item in (2, 3, 4))
        batcher.close()
        done.set()

    done = threading.Event()
    with busy_batcher(max_queue_size=1) as (batcher, release, _):
        batcher.submit(1).add_done_callback(callback)
        release.set()
        assert done.wait(TIMEOUT)
    assert [future.result(0) for future in later] == [4, 6, 8]


def test_a_full_queue_does_not_block_the_event_loop():
    async def main(batcher, release):
        async with batcher:
            tasks = [asyncio.create_task(batcher.submit_async(item)) for item in (1, -2, 3, 4)]
            await asyncio.sleep(0)
            tasks[2].cancel()
            await asyncio.wait([tasks[2]])
            release.set()
            return await asyncio.gather(*tasks, return_exceptions=True)

    with busy_batcher(max_queue_size=1) as (batcher, release, seen):
        one, bad, cancelled, four = asyncio.run(main(batcher, release))
    assert (one, bad.args, type(cancelled), four) == (2, (-2,), asyncio.CancelledError, 8)
    assert seen[1] == [1, -2, 4]


@pytest.mark.parametrize(
    "options",
    [
        {"fn": None},
        {"fn": asyncio.sleep},
        {"max_batch_size": 0},
        {"timeout_ms": math.nan},
        {"timeout_ms": True},
        {"batch_sizes": 8},
        {"batch_sizes": []},
        {"batch_sizes": [0, 8]},
        {"max_queue_size": 0},
    ],
)
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        DynamicBatcher(**{"fn": double} | options)
