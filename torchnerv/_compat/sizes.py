"""Comparisons of sizes, which are symbols while torch exports."""

from typing import Any

import torch


def is_certain(comparison: Any) -> bool:
    """Whether a comparison of sizes holds. In an export, it must for all values of the symbols."""
    if not torch.compiler.is_exporting():
        return bool(comparison)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(comparison)
