"""The controller alone, against made-up devices."""

import math
import random

from hypothesis import assume, given
from hypothesis import settings as examples
from hypothesis import strategies as st

from autobatch.memory.forecast import Event, Trace
from autobatch.search.controller import Controller, Outcome
from autobatch.settings import SearchSettings


def drive(controller, device):
    for _ in range(80):
        if (request := controller.next_request()) is None:
            return controller.answer
        controller.record(device(request, controller.budget_bytes))
    raise AssertionError(f"no end after {[outcome.request for outcome in controller.outcomes]}")


def trace_of(nbytes, operator="op"):
    return Trace(0, [operator], [Event(0, 1, nbytes), Event(-1, 1, -nbytes)])


@st.composite
def search_settings(draw):
    low, step = draw(st.integers(1, 40)), draw(st.sampled_from([1, 1, 2, 8]))
    start = draw(st.none() | st.integers(low + step, 5000))
    return SearchSettings(
        min_batch_size=low, multiple_of=step, start=start, headroom=draw(st.sampled_from([0, 0.05, 0.5]))
    )


@examples(max_examples=1500)
@given(
    settings=search_settings(),
    ceiling=st.integers(1, 10**6),
    limit=st.none() | st.integers(1, 10**9),
    curve=st.tuples(st.integers(1, 10**6), st.integers(0, 10**5), st.integers(0, 100)),
    noise=st.sampled_from([0, 0.05, 3]),
    flakiness=st.sampled_from([0, 0.1, 0.6]),
    fragments=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_any_device_ends_in_bounds_with_a_size_that_passed(
    settings, ceiling, limit, curve, noise, flakiness, fragments, seed
):
    chance = random.Random(seed)
    ceiling = min(ceiling, settings.start or ceiling)

    def device(request, budget):
        size = request.batch_size
        assert settings.min_batch_size <= size <= ceiling
        assert size % settings.multiple_of == 0
        peak = int((curve[0] + curve[1] * size + curve[2] * size**2) * (1 + noise * chance.random()))
        if chance.random() < flakiness:
            return Outcome(request, False, limit, reached_bytes=chance.choice([None, peak]), is_memory=seed % 3 > 0)
        trace = trace_of(peak, chance.choice(["a", "a", "a", "b"])) if request.is_probe and seed % 5 else None
        return Outcome(request, budget is None or peak <= budget, limit, peak if seed % 7 else None, trace=trace)

    controller = Controller(settings, ceiling, limit, fragments=fragments, replay=lambda *_: chance.random() < 0.5)
    answer = drive(controller, device)
    if answer:
        assert any(o.fits and o.request == (answer, False) for o in controller.outcomes)
        assert all(o.fits for o in controller.outcomes if o.request.batch_size <= answer)
    elif ceiling >= settings.smallest_batch_size:
        assert any(not o.fits and o.request.batch_size == settings.smallest_batch_size for o in controller.outcomes)


@examples(max_examples=300)
@given(settings=search_settings(), true=st.integers(1, 20_000), is_traced=st.booleans())
def test_an_unexplained_edge_is_found_within_a_percent(settings, true, is_traced):
    settings = settings.model_copy(update={"headroom": 0})
    ceiling = settings.start or 50_000

    def device(request, _):
        if request.batch_size > true:
            return Outcome(request, False, 10**12)
        peak = 1000 * request.batch_size
        return Outcome(request, True, 10**12, peak, trace=trace_of(peak) if is_traced and request.is_probe else None)

    best = settings.round_down(min(true, ceiling))
    assume(best >= settings.smallest_batch_size)
    assert math.ceil(0.99 * best) <= drive(Controller(settings, ceiling, 10**12), device) <= best


@given(per_sample=st.integers(1, 10**6), per_pair=st.integers(0, 100), true=st.integers(50, 10**5))
def test_an_exact_forecast_needs_one_full_trial(per_sample, per_pair, true):
    def peak(size):
        return per_sample * size + per_pair * size**2

    def device(request, budget):
        nbytes = peak(request.batch_size)
        return Outcome(request, nbytes <= budget, budget, nbytes, trace=trace_of(nbytes) if request.is_probe else None)

    controller = Controller(SearchSettings(headroom=0), 10**6, peak(true) + per_sample // 2)
    assert drive(controller, device) == true
    assert [o.request.batch_size for o in controller.outcomes if not o.request.is_probe] == [true]


def test_a_compiled_step_is_led_by_what_it_needed_and_not_by_replays_of_the_eager_one():
    def device(request, budget):
        nbytes = 1000 * request.batch_size
        if request.is_probe:
            return Outcome(request, True, 10**6, nbytes, trace=trace_of(nbytes))
        return Outcome(request, nbytes <= budget, 10**6, nbytes // 2, needed_bytes=nbytes)

    controller = Controller(SearchSettings(), 10**6, 10**6, fragments=True, replay=lambda _, size, __: size < 800)
    assert drive(controller, device) == 950
    assert len([outcome for outcome in controller.outcomes if not outcome.request.is_probe]) == 2
