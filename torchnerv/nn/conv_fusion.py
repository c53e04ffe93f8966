"""Lets `torch.ao.quantization.fuse_modules` take a `Conv2d`, which it looks up by exact type."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from torchnerv._compat.modules import fusers
from torchnerv.nn.conv import Conv2d
from torchnerv.nn.overrides import has_own


def _fused(fuse: Callable[..., nn.Module], is_qat: bool, layer: Conv2d, *others: Any) -> nn.Module:
    """Fuse as torch would fuse its own layer with these weights."""
    options = {
        "binary": layer.binary,
        "dot": layer.dot and layer.training,
        "batch_norm": layer.norm is not None,
        "activation": layer.activation is not None,
        "a forward of its own": has_own(layer, "forward"),
    }
    if used := [name for name, is_set in options.items() if is_set]:
        raise ValueError(f"a Conv2d with {' and '.join(used)} cannot be fused: leave it out")
    plain: Any = copy.copy(layer)
    vars(plain).pop("forward", None)  # the class's own, bound to the layer that is replaced
    plain.__class__ = nn.Conv2d
    return fuse(is_qat, plain, *others)


fusers().update(
    {
        (Conv2d, *group[1:]): partial(_fused, fuse)
        for group, fuse in fusers().items()
        if group[0] is nn.Conv2d
    }
)
