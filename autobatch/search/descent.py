"""The search's loop: run what the controller asks for, and after each failure clean up and go lower."""

from __future__ import annotations

import logging
from dataclasses import replace

from autobatch.errors import UpdateInterruptedError
from autobatch.forecast import Curve, Forecast
from autobatch.memory import host
from autobatch.recovery.failure import Failure
from autobatch.recovery.oom import Cause, cause_of
from autobatch.recovery.retry import retry
from autobatch.report import Trial
from autobatch.search.controller import Controller, Outcome, Request
from autobatch.search.progress import Display
from autobatch.search.trial import Measurement, TrialRunner
from autobatch.settings import SearchSettings
from autobatch.units import format_bytes

logger = logging.getLogger("autobatch")
# Beside those that workers have prefetched: the batch in use, and the samples and result of the one being collated.
_BATCHES_IN_HAND = 3


class Descent:
    def __init__(self, runner: TrialRunner, settings: SearchSettings, display: Display) -> None:
        self.runner, self.settings = runner, settings
        self.measurements: list[Measurement] = []
        self.trials: list[Trial] = []
        self.rates: dict[int, float] = {}  # samples a second, by batch size
        self._memory, self._display = runner.memory, display
        source = runner.source
        self.ceilings = {"data" if source.is_count_known else "default_ceiling": source.count}
        if settings.max_batch_size is not None:
            self.ceilings = {
                "max_batch_size": settings.max_batch_size,
                **(self.ceilings if source.is_count_known else {}),
            }
        if settings.start is not None:
            self.ceilings["start"] = settings.start
        self.users_limit_bytes = settings.limit_bytes(self._memory.total_bytes())
        self.controller = Controller(
            settings,
            min(self.ceilings.values()),
            self._within_users_limit(self._memory.limit_bytes()),
            fragments=self._memory.fragments,
            rehearse=self._memory.rehearse,
        )

    def run(self) -> int:
        """The size found, or 0."""
        while retry(self._try_next, when=self.may_be_too_large, recover=self._record_failure):
            self.runner.rewind(after_failure=False)
            self._record(None)
        return self.controller.answer

    def _try_next(self) -> bool:
        if self.trials and self.trials[-1].fits and self.needs_repeat():
            self.measure(self.measurements[-1].repeat())
        elif (request := self._next_request()) is not None:
            self.measure(Measurement(request, None if request.is_probe else self._small_first_step()))
        elif self._has_lost_graphs(self.controller.answer):  # training would have to compile them, so do that now
            self.measure(Measurement(Request(self.controller.answer), is_repeat=True))
        else:
            return False
        return True

    def needs_repeat(self) -> bool:
        """Whether the last trial compiled. That leaves the allocator's cache as training will not find it."""
        last = self.measurements[-1]
        return self._memory.fragments and last.has_compiled and not last.is_repeat

    def _has_lost_graphs(self, batch_size: int) -> bool:
        at_size = [each for each in self.measurements if each.request.batch_size == batch_size]
        was_compiled = self._memory.fragments and any(each.has_compiled for each in at_size)
        return was_compiled and at_size[-1] is not self.measurements[-1]

    def _small_first_step(self) -> int | None:
        """The probes were first steps, so the forecast vouches for the one at its own size, and only there."""
        model, is_first = self.controller.forecast, all(trial.is_probe and trial.fits for trial in self.trials)
        if self._memory.fragments or model is None or model.carries_samples or not is_first:
            return None
        return self.trials[0].batch_size

    def measure(self, measurement: Measurement) -> None:
        request = measurement.request
        self._display.trying(request.batch_size, len(self.trials), is_probe=request.is_probe)
        self.measurements.append(measurement)
        self.runner.run(measurement, self._allowed_bytes(measurement))

    def _allowed_bytes(self, measurement: Measurement) -> int | None:
        """A repeat may spread into the headroom, as training will: the cache is then flushed later, for good or ill."""
        allowed = self.controller.limit_bytes if measurement.is_repeat else self.controller.budget_bytes
        return None if allowed is None else max(0, allowed - measurement.set_aside_bytes)

    def _next_request(self) -> Request | None:
        """The controller's choice, made again if the memory that it is forecast to need turns out not to be there."""
        controller = self.controller
        request, model, limit = controller.next_request(), controller.forecast, controller.limit_bytes
        if request is None or model is None or limit is None:
            return request
        wanted = min(int(model.peak_bytes(request.batch_size) / (1 - self.settings.headroom)), limit)
        controller.limit_bytes = self._within_users_limit(self._memory.tested_limit_bytes(wanted))
        return request if controller.limit_bytes == limit else controller.next_request()

    def may_be_too_large(self, error: BaseException) -> bool:
        if len(self.measurements) == len(self.trials):  # not from a trial
            return False
        if isinstance(error, UpdateInterruptedError):  # from a custom_step, and the snapshot undoes it
            return True
        cause, batch_size = cause_of(error), self.measurements[-1].request.batch_size
        if cause is Cause.DEVICE_LOST:
            passed = max((trial.batch_size for trial in self.trials if trial.fits), default=None)
            logger.error("The device was lost at batch size %d. The largest that ran was %s.", batch_size, passed)
        if cause is Cause.MAYBE_MEMORY:  # if the smallest size raises it too, it was something else
            return batch_size > self.settings.smallest_batch_size
        if cause is Cause.TOO_SMALL:  # a symptom, once the size above has run out of memory
            return batch_size == 1 and not all(trial.fits for trial in self.trials)
        return cause in (Cause.OUT_OF_MEMORY, Cause.SIZE_LIMIT)

    def _record_failure(self, failure: Failure) -> None:
        self.runner.rewind(after_failure=True)
        self._record(failure)

    def _record(self, failure: Failure | None) -> None:
        measurement = self.measurements[-1]
        request, usage = measurement.request, measurement.usage
        if failure is None:
            allowed = self._allowed_bytes(measurement)
            fits = allowed is None or usage.peak_bytes is None or usage.peak_bytes <= allowed
            limit = self._within_users_limit(self._memory.limit_bytes())
            outcome = Outcome(request, fits, limit, usage.tensor_peak_bytes, trace=usage.trace)
            if measurement.is_repeat and usage.peak_bytes:
                outcome = replace(outcome, needed_bytes=usage.peak_bytes + measurement.set_aside_bytes)
        else:
            outcome = self._failed_outcome(request, usage.tensor_peak_bytes, failure)
        measurement.usage = replace(usage, trace=None)
        self.controller.record(outcome)
        self.log_trial(fits=outcome.fits, error=failure.message if failure else None)
        self._bound_by_host()

    def log_trial(self, *, fits: bool, error: str | None = None) -> None:
        """Add the last measurement to the report."""
        measurement = self.measurements[-1]
        (batch_size, is_probe), peak_bytes = measurement.request, measurement.usage.peak_bytes
        self.trials.append(
            Trial(
                batch_size=batch_size,
                fits=fits,
                peak_bytes=peak_bytes,
                seconds=measurement.seconds,
                is_probe=is_probe,
                error=error,
            )
        )
        verdict = "fits" if fits else "does not fit"
        logger.debug("Batch size %d %s; its peak was %s.", batch_size, verdict, format_bytes(peak_bytes))

    def _failed_outcome(self, request: Request, held_bytes: int | None, failure: Failure) -> Outcome:
        if failure.requested_bytes is None or held_bytes is None:
            limit, reached = self._memory.limit_bytes(), None
        else:
            reached = held_bytes + failure.requested_bytes
            limit = self._memory.tested_limit_bytes(reached)
        is_memory = failure.cause is not Cause.SIZE_LIMIT
        return Outcome(request, False, self._within_users_limit(limit), reached_bytes=reached, is_memory=is_memory)

    def _within_users_limit(self, limit_bytes: int | None) -> int | None:
        return min((limit for limit in (limit_bytes, self.users_limit_bytes) if limit is not None), default=None)

    def _bound_by_host(self) -> None:
        """Batches take host memory too, many times over when workers prefetch them."""
        sample_bytes, prefetched = self.runner.sample_bytes, self.runner.source.prefetched_batches
        is_host = self._memory.device.type == "cpu"
        is_settled = any(not trial.is_probe for trial in self.trials)  # free memory flickers; the ceiling must not
        if not sample_bytes or (is_host and not prefetched) or (is_settled and "host_memory" in self.ceilings):
            return
        room = host.available_bytes() * (1 - self.settings.headroom)
        ceiling = room / (sample_bytes * (prefetched + _BATCHES_IN_HAND))
        if is_host and (model := self.controller.forecast) is not None:
            with_workers = Forecast([curve.plus(Curve(0, sample_bytes * prefetched)) for curve in model.curves])
            ceiling = with_workers.largest_batch_size(room + (self._memory.in_use_bytes() or 0))
        if prefetched and (shared := host.shared_memory_bytes()) is not None:
            ceiling = min(ceiling, shared / (sample_bytes * (prefetched + 1)))
        self.ceilings["host_memory"] = max(int(ceiling), self.settings.smallest_batch_size)
        self.controller.ceiling = min(self.ceilings.values())
