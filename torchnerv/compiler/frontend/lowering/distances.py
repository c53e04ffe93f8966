"""The table's entries for the distances between two sets of points."""

import math
import operator

from torchnerv.compiler.frontend.lowering.formulas import NoFusedForm, maximum
from torchnerv.compiler.frontend.lowering.products import product
from torchnerv.compiler.frontend.lowering.reductions import norm, root
from torchnerv.compiler.frontend.lowering.rows import Rows
from torchnerv.compiler.frontend.lowering.site import Entry, Site


def _pairwise(site: Site, a: Rows, b: Rows, order: float) -> Rows:
    if order == math.inf:  # whose gradient is not that of the norm at a tie
        raise NoFusedForm
    gaps = site.map(operator.sub, a.unsqueeze(-2), b.unsqueeze(-3))
    axes = gaps.own_axes(-1)
    return gaps.like(norm(gaps.value, axes, order)).without(axes)


def _euclidean(site: Site, a: Rows, b: Rows) -> Rows:
    """Lower the form that torch takes for many points, which is |a|² + |b|² - 2 a·b."""
    down, across = (x.like(x.value * x.value).sum(-1) for x in (a, b))
    terms = down, across.swapped(), product(a, b.swapped(), with_weights=a.rank == b.rank <= 3)
    return site.map(lambda p, q, dot: root(maximum(p + q - 2 * dot, 0)), *terms)


ENTRIES: dict[str, Entry] = {"_cdist_forward": _pairwise, "_euclidean_dist": _euclidean}
