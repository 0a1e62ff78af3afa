"""A loop that decodes by hand, and passes a cache of keys and values from one call of a step to the next."""

import logging
from functools import partial

import pytest
import torch
import transformers

import autobatch
from autobatch.testing import inject_oom
from tests.checks import logged
from tests.strategies.test_models import llama


@pytest.mark.parametrize("calls_before", [0, 4])
@pytest.mark.parametrize(("is_static", "window"), [(False, None), (False, 7), (True, None)])
def test_a_cache_that_is_a_further_argument_goes_back_whole(is_static, window, calls_before):
    model, tokens = llama(initializer_range=0.2), torch.randint(1, 64, (6, 8, 5))
    config = transformers.MistralConfig(sliding_window=window, num_hidden_layers=2)
    make = partial(transformers.StaticCache, max_cache_len=32) if is_static else transformers.DynamicCache
    cache, plain_cache = make(config=config), make(config=config)

    def predict(ids, cache):
        return model(ids, None, None, cache).logits

    expected = [torch.no_grad()(predict)(ids, plain_cache) for ids in tokens]
    step = autobatch.infer_step(model, exact=True)(predict)
    with inject_oom(model.lm_head, after=calls_before) as fault:
        torch.testing.assert_close([step(ids, cache) for ids in tokens], expected)
    assert (fault.fired, cache.get_seq_length()) == (1, 30)


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_cache_that_a_split_leaves_out_is_warned_of_once(use_cache):
    model = llama()
    step = autobatch.infer_step(model)(lambda ids: model(ids, use_cache=use_cache))
    with inject_oom(model.lm_head, above=4), logged(logging.WARNING) as log:
        outputs = [step(torch.randint(1, 64, (8, 5))) for _ in range(2)]
    assert (step.strategy, list(outputs[1].values())[1:]) == ("accumulate", [None] * use_cache)
    assert sum("cache of keys and values" in line for line in log) == use_cache
