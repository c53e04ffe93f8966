"""Mean and variance in one pass."""

import numpy as np


class Moments:
    """Of each column, over all the rows added.

    It keeps the mean and the squared distances from it, in float64, and merges each block's (Chan,
    Golub and LeVeque's update). A sum of squares would lose the variance of values far from zero.
    """

    def __init__(self, width: int) -> None:
        self.count, self.mean, self._squares = 0, np.zeros(width), np.zeros(width)

    def add(self, rows: np.ndarray) -> None:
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
        """1 for a column that never changes, which is then safe to divide by."""
        std = np.sqrt(self._squares / max(1, self.count))
        return np.where(std > 1e-12 * abs(self.mean), std, 1)
