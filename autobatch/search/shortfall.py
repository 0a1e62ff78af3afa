"""How much a step would need, when not even its smallest batch can be run to the end."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from dataclasses import replace

from autobatch.memory.forecast import Curve, Forecast
from autobatch.memory.storages import bytes_of
from autobatch.recovery.attempt import roll_back
from autobatch.recovery.compilation import uncompiled
from autobatch.search.cuda_kernels import updates_as_on_cuda
from autobatch.search.shapes import ShapeTracer, with_fake_weights
from autobatch.search.trial import TrialRunner
from autobatch.settings import SearchSettings
from autobatch.state.optimizers import plain_optimizer, state_of
from autobatch.torch_internals import fake_tensor_mode


def forecast_from_shapes(runner: TrialRunner, settings: SearchSettings) -> Forecast | None:
    """Trace the step with fake weights. None if it cannot run that way, or needs the other ranks."""
    if runner.model.wrappers:
        return None
    step, state, forecast = runner.step, runner.state, None
    tracer = ShapeTracer(fake_mode := fake_tensor_mode())
    smallest, unit = max(settings.smallest_batch_size, 2), settings.multiple_of

    def run(batch_size: int) -> None:
        with tracer.as_one_operator("loading"):
            batch = runner.source.draw(batch_size)
        step.begin_trial()
        runner.run_step(batch, batch_size)
        runner.model.module.zero_grad()

    def reset() -> None:
        step.end_trial()
        for optimizer in optimizers:
            optimizer.state.clear()

    optimizers = list(map(plain_optimizer, state.optimizers))
    held = (runner.memory.in_use_bytes() or 0) - bytes_of(state_of(optimizers), runner.memory.device)
    try:
        with (
            suppress(Exception),
            uncompiled(),
            with_fake_weights(state.inventory.modules, fake_mode),
            updates_as_on_cuda() if runner.memory.device.type == "cuda" else nullcontext(),
        ):
            for group in (group for optimizer in optimizers for group in optimizer.param_groups):
                group["params"] = list(map(fake_mode.from_tensor, group["params"]))
            forecast = tracer.forecast(runner.model.module, run, [smallest + unit * each for each in (0, 1, 3)], reset)
    finally:
        step.end_trial()
        roll_back(state)
    return forecast and replace(forecast, curves=[curve.plus(Curve(held)) for curve in forecast.curves])
