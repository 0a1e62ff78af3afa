from functools import partial

from autobatch.strategies.analysis.sites import current_site
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding
from tests.guard.twins import Twins, batch_of, mlp


def test_a_call_keeps_its_site_once_python_has_specialised_it():
    def two_calls():
        return next(iter(partial(current_site), None)), next(iter(partial(current_site), None))

    assert len({site for _ in range(100) for site in two_calls()}) == 2


def test_the_functions_that_einx_writes_for_each_shape_count_as_their_callers_line():
    import einx

    twins = Twins(mlp(), lambda model, batch: einx.multiply("b c, b", model(batch[0]), batch[1]).mean())
    with inject_oom(twins.model[0], above=4) as fault:
        twins.step(batch_of(16))
    twins.plain_step(batch_of(16))
    assert (bool(fault.fired), twins.step.strategy) == (True, "accumulate")
    assert_within_rounding(list(twins.model.parameters()), list(twins.plain.parameters()))
