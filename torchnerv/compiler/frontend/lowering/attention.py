"""The table's entries for `scaled_dot_product_attention`."""

import math
import operator
from typing import Any

from torchnerv.compiler.frontend.lowering.formulas import NoFusedForm
from torchnerv.compiler.frontend.lowering.products import product
from torchnerv.compiler.frontend.lowering.reductions import safe_softmax
from torchnerv.compiler.frontend.lowering.rows import Rows
from torchnerv.compiler.frontend.lowering.site import Entry, Site
from torchnerv.compiler.ir.values import index, where


def _attention(
    site: Site,
    query: Rows,
    key: Rows,
    value: Rows,
    is_causal: bool = False,
    attn_mask: Rows | None = None,
    scale: Any = None,
) -> Any:
    if query.shape[:2] != key.shape[:2]:
        raise NoFusedForm
    factor = site.tensor(query.shape[-1] ** -0.5 if scale is None else scale)
    scores = site.map(operator.mul, product(query, key.swapped(), with_weights=False), factor)
    if attn_mask:
        scores = site.map(operator.add, scores, site.tensor(attn_mask))
    own, (down, across) = scores.value, scores.own_axes([-2, -1])
    if is_causal:
        own = where(index(own.shape, across) <= index(own.shape, down), own, -math.inf)
    return product(scores.like(safe_softmax(own, [across])), value, with_weights=False), None


def _efficient_attention(
    site: Site,
    query: Rows,
    key: Rows,
    value: Rows,
    bias: Rows | None,
    dropout: Any = 0,
    is_causal: bool = False,
    scale: Any = None,
) -> Any:
    """Lower the form that torch takes on a GPU."""
    if dropout:
        raise NoFusedForm
    return *_attention(site, query, key, value, is_causal, bias, scale), None, None


ENTRIES: dict[str, Entry] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_efficient_attention": _efficient_attention,
}
