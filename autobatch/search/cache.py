"""`cache=`: answers remembered in a JSON file."""

from __future__ import annotations

import hashlib
import logging
import os
import tempfile
import types
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError

from autobatch.data.costliest import extents_of
from autobatch.report import Report
from autobatch.search.trial import TrialRunner
from autobatch.settings import SearchSettings
from autobatch.state.optimizers import plain_optimizer

logger = logging.getLogger("autobatch")
_START = '{"format_version":1,'
_UNKEYED_SETTINGS = {"cache", "progress", "scan_seconds", "timing_seconds", "local"}
# Left out while they have their defaults, so that the keys of 0.1.0 still match.
_LATER = {("accumulation_steps", 1), ("effective_batch_size", None)}


class _File(BaseModel):
    """The cache as it is stored."""

    format_version: Literal[1]
    reports: dict[str, Report]


class Cache:
    """One key's entry in the file. Any trouble with the file is a warning, since a search can always be run."""

    def __init__(self, path: Path, key: str) -> None:
        self._path, self._key = path.resolve(), key  # or writing would replace a symbolic link
        self._is_writable = True

    def read(self) -> Report | None:
        return self._reports(warns=True).get(self._key)

    def write(self, report: Report) -> None:
        reports = {**self._reports(warns=False), self._key: report}  # again, for what other jobs have added since
        if not self._is_writable:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
                draft = Path(folder, "draft")
                draft.write_text(_File(format_version=1, reports=reports).model_dump_json(), encoding="utf-8")
                os.replace(draft, self._path)
        except OSError as error:
            logger.warning("The cache at %s could not be written: %s", self._path, error)

    def _reports(self, *, warns: bool) -> dict[str, Report]:
        try:
            content = self._path.read_text(encoding="utf-8-sig")
            if _is_someone_elses(content):
                self._is_writable = False
                raise ValueError("it is a newer release's cache or some other file, and is left as it is")
            return _File.model_validate_json(content).reports
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            self._is_writable &= not isinstance(error, UnicodeError)  # a cache is text
            if warns:
                problem = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
                logger.warning("The cache at %s cannot be read, so the search starts afresh: %s.", self._path, problem)
            return {}


def _is_someone_elses(content: str) -> bool:
    """A damaged cache is empty, zeroed, or starts as ours do. A mistyped path must not cost the user a file."""
    start = "".join(content[:64].split())
    return bool(start.strip("\0")) and not (start.startswith(_START) or _START.startswith(start))


def key_of(runner: TrialRunner, settings: SearchSettings, world_size: int) -> str:
    """A hash of all that decides the answer. Weights' values and learning rates do not, and are left out."""
    model, device = runner.model.module, runner.memory.device
    tensors = [*model.named_parameters(), *model.named_buffers()]
    is_lazy = torch.nn.parameter.is_lazy
    description = [
        [(name, type(module).__name__) for name, module in model.named_modules()],
        [(name, is_lazy(t) or (t.shape, t.dtype, t.requires_grad)) for name, t in tensors],
        [_identity(function) for function in runner.step.functions()],
        (list(extents_of(runner.source.draw(2)).items()), runner.source.count, runner.source.prefetched_batches),
        [_optimizer_identity(plain_optimizer(optimizer)) for optimizer in runner.state.optimizers],
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        (device.type, runner.memory.name(), runner.memory.total_bytes(), world_size, torch.__version__),
        [(name, value) for name, value in settings if name not in _UNKEYED_SETTINGS and (name, value) not in _LATER],
    ]
    return hashlib.sha256(repr(description).encode()).hexdigest()


def _optimizer_identity(optimizer: torch.optim.Optimizer) -> object:
    switches = [
        (len(group["params"]), bool(group.get("momentum")), [name for name, value in group.items() if value is True])
        for group in optimizer.param_groups
    ]
    return type(optimizer).__name__, switches


def _identity(function: Any) -> object:
    """The function's own code, but not that of what it calls."""
    if isinstance(function, types.CodeType):
        constants = [_identity(each) if isinstance(each, types.CodeType) else each for each in function.co_consts]
        return function.co_code, function.co_names, [each for each in constants if not isinstance(each, frozenset)]
    code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
    return type(function).__name__ if code is None else _identity(code)
