from functools import partial

from autobatch.strategies.analysis.sites import current_site


def test_a_call_keeps_its_site_once_python_has_specialised_it():
    def two_calls():
        return next(iter(partial(current_site), None)), next(iter(partial(current_site), None))

    assert len({site for _ in range(100) for site in two_calls()}) == 2
