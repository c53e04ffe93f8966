"""The dot penalty, pair by pair."""

from itertools import combinations

from torch import Tensor


def dot_penalty(output: Tensor, exact: bool) -> Tensor:
    """Half the sum, over pairs of filters, of the squared cosine of their outputs `[B, C, ...]`.

    Unless it is `exact`, its gradient holds the norms constant.
    """
    vectors = [vector for vector in output.transpose(0, 1).flatten(1) if vector.any()]
    units = [v / (v.norm() if exact else v.norm().detach()) for v in vectors]
    return sum((a.dot(b) ** 2 / 2 for a, b in combinations(units, 2)), output.flatten()[:0].sum())
