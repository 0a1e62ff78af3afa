"""How a strategy says that it does not suit this batch after all. None of these reaches the user."""

from torch.utils.checkpoint import CheckpointError


class NotExact(Exception):
    """The result would differ from the whole batch's. The text is a clause that says why."""


class StaleAnalysis(NotExact):
    """The step has run code that the analysis did not see, so it should be analysed again."""


class LongerInput(StaleAnalysis):
    """A module's input has grown along an axis that was too short to show whether the rows stay apart and in order."""


class CannotRecompute(NotExact):
    """A module's forward pass would not give the same result if it were run again."""


class ChangesInput(CannotRecompute):
    """A block has changed its input in place. The same plan is tried again, with that block's activations kept."""


class NeedsCountsFirst(NotExact):
    """Gradients that were reduced across ranks cannot be rescaled, so the denominators must be counted beforehand."""


def is_from_recomputing(kind: type[BaseException], message: str) -> bool:
    is_changed = "modified by an inplace operation" in message
    return issubclass(kind, CannotRecompute | CheckpointError) or is_changed or is_from_saved_tensor_hooks(message)


def is_from_saved_tensor_hooks(message: str) -> bool:
    """`torch.func.grad` and its kin refuse to run under the hooks by which activations are dropped or offloaded."""
    return "support saved tensor hooks" in message
