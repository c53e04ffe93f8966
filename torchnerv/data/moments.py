"""Mean and variance in one pass."""

import numpy as np


class Moments:
    """Accumulates the mean and standard deviation of each column, over all the rows added.

    It keeps the mean and the squared distances from it, in float64, and merges each block's (Chan,
    Golub and LeVeque's update). A sum of squares would lose the variance of values far from zero.

    Args:
        width: The number of columns.

    Example:
        >>> moments = Moments(2)
        >>> moments.add(np.array([[0.0, 5.0], [4.0, 5.0]]))
        >>> moments.mean, moments.std
        (array([2., 5.]), array([2., 1.]))
    """

    def __init__(self, width: int) -> None:
        self.count, self.mean, self._squares = 0, np.zeros(width), np.zeros(width)

    def add(self, rows: np.ndarray) -> None:
        """Merge a block `[rows, width]` into the statistics."""
        if not (added := len(rows)):
            return
        mean, count = rows.mean(0, np.float64), self.count + added
        centred, step = rows - mean, mean - self.mean
        self._squares += (
            np.einsum("ij,ij->j", centred, centred) + step**2 * self.count * added / count
        )
        self.mean += step * added / count
        self.count = count

    @property
    def std(self) -> np.ndarray:
        """Each column's standard deviation. A constant column gets 1, to be safe to divide by."""
        std = np.sqrt(self._squares / max(1, self.count))
        return np.where(std > 1e-12 * abs(self.mean), std, 1)
