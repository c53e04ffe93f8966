"""Lets `torch.ao.quantization.fuse_modules` take our layers, which it looks up by exact type."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from torchnerv._compat.modules import fusers
from torchnerv.nn.overrides import has_own
from torchnerv.nn.packing import OUR_LAYERS


def _fused(
    fuse: Callable[..., nn.Module], kind: type, is_qat: bool, layer: Any, *others: Any
) -> nn.Module:
    """Fuse as torch would fuse its own layer with these weights."""
    options = {
        "binary": layer.binary,
        "binary_input": layer.binary_input,
        "dot": kind is nn.Conv2d and layer.dot and layer.training,
        "batch_norm": layer.norm is not None,
        "activation": layer.activation is not None,
        "a forward of its own": has_own(layer, "forward"),
    }
    if used := [name for name, is_set in options.items() if is_set]:
        raise ValueError(
            f"a {kind.__name__} with {' and '.join(used)} cannot be fused: leave it out"
        )
    plain: Any = copy.copy(layer)
    vars(plain).pop("forward", None)  # the class's own, bound to the layer that is replaced
    plain.__class__ = kind
    return fuse(is_qat, plain, *others)


fusers().update(
    {
        (OUR_LAYERS[group[0]], *group[1:]): partial(_fused, fuse, group[0])
        for group, fuse in fusers().items()
        if group[0] in OUR_LAYERS
    }
)
