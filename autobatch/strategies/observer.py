"""Checking that real micro-batches run as the analysed rows did, and reading their denominators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from autobatch.memory.storages import tensors_among
from autobatch.strategies.analysis import operators
from autobatch.strategies.analysis.records import Key
from autobatch.strategies.analysis.sites import Site, current_site, is_in_compiled_code, is_wrappers_own
from autobatch.strategies.analysis.values import Denominator, Reading
from autobatch.strategies.errors import NotExact, StaleAnalysis
from autobatch.strategies.expected import MOVES, Expected, Form, Place, axes_in, form_of, numbers_in
from autobatch.strategies.unused import UnusedResults
from autobatch.strategies.unwatched import except_in
from autobatch.torch_internals import EagerOperatorMode, name_of_operator, named_arguments

_SELECTIONS = ("index", "masked_select", "nonzero")
# A guarded step that the watched one calls may split its rows further.
_innermost_rows: ContextVar[int] = ContextVar("innermost_rows")


class Observer:
    """Watches the forward pass of each micro-batch of one batch. With no `expected`, it only reads.

    With `may_loop`, the same code may run more often in one micro-batch than in another, as it does in generation.
    """

    def __init__(
        self,
        expected: Expected | None,
        denominators: Iterable[Denominator] = (),
        results: Iterable[Reading] = (),
        *,
        has_wrappers: bool,
        may_loop: bool = False,
    ) -> None:
        self.readings: list[dict[Reading, float]] = []
        self._expected, self._has_wrappers, self._may_loop = expected, has_wrappers, may_loop
        self._wanted: dict[Key, set[Reading]] = {}
        self._from_python: list[Reading] = []
        self._reads_values = False
        for denominator in denominators:
            for reading in (denominator.divisor, denominator.counted):
                self._wanted.setdefault(reading.key, set()).add(reading)
            self._from_python += [denominator.divisor] if denominator.is_from_python else []
            self._reads_values |= not denominator.is_by_rows
        for reading in results:
            self._wanted.setdefault(reading.key, set()).add(reading)
        self.unused = UnusedResults()
        self._first_path: list[Any] | None = None
        self._difference: str | None = None  # between an operator and the analysed one
        self._other_number: Site | None = None
        self._unused_source: Site | None = None
        self._counts: dict[int, list[int]] = {}  # for each watched pass, how often it called the wanted operators

    @contextmanager
    def watching(self, rows: int = 0, caller: Site | None = None) -> Iterator[None]:
        """Raises `NotExact` at the end if this pass went another way than the analysis, or than the first pass."""
        self._calls, self._found, self._path = Counter[tuple[Site, str]](), dict[Reading, Any](), list[Any]()
        self._has_selected_nothing, self._caller, self._forms = False, caller, set[Form]()
        self._rows, self._has_rows = rows, dict[tuple[Site, str], bool]()
        with ExitStack() as stack:
            stack.callback(_innermost_rows.reset, _innermost_rows.set(rows))
            if self._expected is not None or self._wanted:
                stack.enter_context(EagerOperatorMode(self._run, sees_shards=True))
            yield
        index = len(self.readings)
        self._counts[index] = self._end_pass()
        if self._expected is not None:
            self._check(self._expected)

    @contextmanager
    def reading_only(self, like: int) -> Iterator[None]:
        """For a pass that must take the path of an earlier one, with the same shapes. It costs far less."""
        if not self._reads_values:
            self.readings.append(self.readings[like])
            yield
            return
        self._calls, self._found = Counter(), {}
        names = {name for _, name, _ in self._wanted}

        def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            result = operator(*args, **kwargs)
            if (name := name_of_operator(operator)) in names:
                self._note(name, named_arguments(operator, args, kwargs), result)
            return result

        modules = self._expected.without_denominators if self._expected else ()
        with except_in(modules, EagerOperatorMode(run, sees_shards=True)):
            yield
        if self._end_pass() != self._counts[like]:
            raise StaleAnalysis("micro-batches of the same shape do not divide in the same places")

    def check_divisors(self, rows: list[int]) -> None:
        """Call it after the last pass. A divisor of 1 may be `max(count, 1)` of nothing, unless it counts the rows."""
        for divisor in self._from_python if self._expected and self._expected.can_count_rows else ():
            if 1 in (values := [each.get(divisor) for each in self.readings[: len(rows)]]) and values != rows:
                raise NotExact(f"a micro-batch divides by 1 at {divisor.key[0]}, and that count may have been clamped")

    def _end_pass(self) -> list[int]:
        self.readings.append({reading: float(value) for reading, value in self._found.items()})
        return [self._calls[key[:2]] for key in self._wanted]

    def _note(self, name: str, arguments: dict[str, Any], result: Any) -> Key:
        site = current_site()
        self._calls[site, name] += 1
        key = site, name, self._calls[site, name]
        for reading in self._wanted.get(key, ()):
            self._found[reading] = _read(reading, arguments, result)
        return key

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, name, expected = operator(*args, **kwargs), name_of_operator(operator), self._expected
        self.unused.follow((args, kwargs), result)
        if name == "slice" and expected is not None:  # it may be returned, with no further operator to show it
            self._note_rows(expected, current_site(), name, result)
        if name in MOVES or name.startswith(("profiler::", "prim::")):
            return result
        arguments = named_arguments(operator, args, kwargs)
        site = (key := self._note(name, arguments, result))[0]
        if expected is None or site.is_harmless or (self._has_wrappers and is_wrappers_own()):
            return result
        if key in expected.unused:
            self.unused.add(result, site)
        self._forms.add(form_of(key, arguments))
        place: Place = site, operators.mode_of(name, arguments)
        if place in expected.first_time_only or (expected.skips_compiled_code and is_in_compiled_code()):
            return result
        place = None if site == self._caller else site, place[1]
        if (axes := axes_in(arguments)) not in expected.axes.get((place[0], name), (axes,)):
            self._difference = self._difference or f"`{name}` at {site} works along another axis than before"
        self._note_rows(expected, site, name, result)
        if key in expected.empty and tensors_among(result)[0].numel():
            self._difference = self._difference or f"`{name}` at {site} selects nothing in the rows that were analysed"
        if name == "masked_scatter" and arguments["mask"].expand_as(result).sum() != arguments["source"].numel():
            self._unused_source = site  # in the whole batch, the next rows would get what is left
        if not self._path or self._path[-1][0] != place:
            self._path.append((place, []))
        if name in _SELECTIONS and not result.numel():
            self._has_selected_nothing = True
        elif key in expected.choices:
            self._path[-1][1].append((key[2], result))
        elif key not in expected.varying:
            self._path[-1][1].extend(numbers := numbers_in(name, arguments, result))
            if numbers and not expected.allows(key, numbers):
                self._other_number = site
        return result

    def _note_rows(self, expected: Expected, site: Site, name: str, result: Any) -> None:
        """One call at each line is enough, since torch's own layers may make further ones for other strides."""
        if (axis := expected.row_axes.get((None if site == self._caller else site, name))) is not None:
            output = tensors_among(result)[0]
            rows = _innermost_rows.get(self._rows)  # autograd's own threads may not see the variable
            has_rows = not output.is_nested and output.shape[axis : axis + 1] == (rows,)
            self._has_rows[site, name] = has_rows or self._has_rows.get((site, name), False)

    def _check(self, expected: Expected) -> None:
        if differing := {place for place, _ in self._path} ^ expected.places:
            raise StaleAnalysis(f"the code at {min(str(site) for site, _ in differing)} runs only for some data")
        if missing := expected.reductions - self._forms:
            raise StaleAnalysis(f"the code at {min(str(form[0]) for form in missing)} reduces the rows in another way")
        if more := [line for line, calls in expected.means.items() if self._calls[line] > calls]:
            raise StaleAnalysis(
                f"the code at {more[0][0]} takes more means than it did for the rows that were analysed"
            )
        for (site, name), has_rows in self._has_rows.items():
            if not has_rows:  # as with `x[k:]`, once `k` is no longer 0
                raise StaleAnalysis(f"`{name}` at {site} no longer has one result for each row")
        if self._difference:
            raise StaleAnalysis(self._difference)
        if self._unused_source:
            raise NotExact(f"`masked_scatter` at {self._unused_source} lets one row take from another")
        if self._has_selected_nothing and self._from_python:
            raise NotExact("a micro-batch selects nothing, and the count that it divides by may have been clamped")
        self._first_path = self._path if self._may_loop else self._first_path or self._path
        for (place, numbers), (first_place, first_numbers) in zip(self._path, self._first_path, strict=False):
            if place != first_place:
                raise NotExact(f"micro-batches take different paths at {place[0]}")
            if set(numbers) != set(first_numbers):
                raise NotExact(f"a number at {place[0]} differs from one micro-batch to the next")
        if len(self._path) != len(self._first_path):
            raise NotExact("micro-batches take paths of different lengths")
        if self._other_number:  # a count may well be the same in all micro-batches
            raise StaleAnalysis(f"a number at {self._other_number} may be a count over the rows")


def _read(reading: Reading, arguments: dict[str, Any], result: Any) -> Any:
    if reading.what == "result":
        return result
    if reading.what == "total weight":
        # The kernel adds its weights up in the precision of the scores, which may be too coarse to count in.
        counted = arguments["target"] != arguments["ignore_index"]
        return counted.sum() if arguments["weight"] is None else result[1].detach()
    if reading.what == "elements":
        return arguments["self"].numel() / max(result.numel(), 1)
    if reading.what == "rows":
        return len(arguments["self"])
    if reading.what == "reciprocal":
        return 1 / arguments["other"] if arguments["other"] else 0.0
    value = arguments[reading.what]
    if isinstance(value, Tensor) and value.requires_grad:
        raise StaleAnalysis(f"the divisor at {reading.key[0]} has a gradient")
    return value
