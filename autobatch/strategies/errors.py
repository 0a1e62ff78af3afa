"""How a strategy says that it does not suit this batch after all. None of these reaches the user."""


class NotExact(Exception):
    """The result would differ from the whole batch's. The text is a clause that says why."""


class StaleAnalysis(NotExact):
    """The step has run code that the analysis did not see, so it should be analysed again."""


class CannotRecompute(NotExact):
    """A module's forward pass would not give the same result if it were run again."""


class NeedsCountsFirst(NotExact):
    """Gradients that were reduced across ranks cannot be rescaled, so the denominators must be counted beforehand."""
