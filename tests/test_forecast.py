import pytest

from autobatch.memory.forecast import Event, Trace, fit, line_through


def step(*operators):
    """A trace from lists of (address, nbytes), one list for each operator."""
    events = [Event(index, address, nbytes) for index, moves in enumerate(operators) for address, nbytes in moves]
    return Trace(1000, [f"op{index}" for index in range(len(operators))], events)


def fitted(build):
    return fit({size: build(size) for size in (2, 3, 5)})


def test_the_peak_may_move_from_the_optimizer_to_the_activations():
    model = fitted(lambda n: step([(1, 100 * n)], [(1, -100 * n)], [(2, 50_000), (2, -50_000)]))
    assert model.peak_bytes(5) == 51_000
    assert model.peak_bytes(1000) == 101_000
    assert model.largest_batch_size(101_000) == 1000
    assert model.largest_batch_size(50_999) == 0


def test_pairwise_tensors_grow_with_the_square():
    assert fitted(lambda n: step([(1, 4 * n * n)], [(1, -4 * n * n)])).peak_bytes(1000) == pytest.approx(4_001_000)


def test_padding_is_not_mistaken_for_a_square():
    def padded(n):
        return -(-100_000 * n // 4096) * 4096

    assert fitted(lambda n: step([(1, padded(n))], [(1, -padded(n))])).peak_bytes(1000) == pytest.approx(1e8, rel=0.02)


def test_what_outlives_the_step_counts_from_its_start():
    assert fitted(lambda n: step([(1, 100 * n)], [(1, -100 * n)], [(2, 7000)])).peak_bytes(10) == 9000


def test_a_workspace_that_appears_at_a_tiny_size_is_not_extrapolated():
    assert fitted(lambda n: step([(1, 10**6), (1, -(10**6))] if n == 5 else [])).peak_bytes(1000) == 1_001_000


def test_no_forecast_from_steps_that_differ_or_readings_that_do_not_rise():
    assert fitted(lambda n: step(*[[(i, 8)] for i in range(n)])) is None
    assert line_through({2: 500, 8: 500}) is None
