"""How many steps Python runs before a loop is tried again, within one run of it."""

from torchnerv.autofuse.trial.context import NoTimeLoop, Unsteady
from torchnerv.autofuse.trial.trial import Ends
from torchnerv.compiler.unsupported import Unsupported

_MOST_REFUSALS, MOST_UNSTEADY = 2, 4
"""A loop is given up after so many refusals in a row, or so many steps unlike the next."""


class TooShort(Unsupported):
    """A kernel would not pay for the `steps` that take the trial's path, but from the `fewest`."""

    def __init__(self, reason: str, steps: int, fewest: float) -> None:
        super().__init__(reason)
        self.steps, self.fewest = steps, fewest


class Retries:
    """Counts the tries that have gained nothing. The pauses between those grow."""

    def __init__(self) -> None:
        self._refusals = self._unsteady = self._pause = 0

    def _longer_pause(self) -> int:
        self._pause = max(1, 4 * self._pause)
        return self._pause

    def after_refusal(self, cause: Unsupported, same_path: int, remaining: int) -> int:
        """Return the steps before the next try, which are all that remain if there is none.

        Args:
            same_path: For how many steps the trial's path holds, or 0 if for all.
        """
        if isinstance(cause, TooShort):
            return max(cause.steps, self._longer_pause()) if cause.fewest < remaining else remaining
        self._unsteady += isinstance(cause, Unsteady)
        self._refusals += not isinstance(cause, Unsteady)
        is_final = self._refusals == _MOST_REFUSALS or self._unsteady == MOST_UNSTEADY
        has_no_work = isinstance(cause, NoTimeLoop) and not same_path  # on any later path either
        return remaining if is_final or has_no_work or isinstance(cause, Ends) else same_path or 1

    def after_kernel(self, has_paid: bool) -> int:
        """Return the steps before the next try, beyond the kernel's tail."""
        if not has_paid:
            return self._longer_pause()
        self._refusals = self._unsteady = self._pause = 0
        return 0
