"""Which layers can be packed, and the scale and bias into which their batch norm is folded."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv._compat.modules import convolves_as_torch
from torchnerv.nn.binary_layer import BinaryLayer
from torchnerv.nn.conv import Conv1d, Conv2d
from torchnerv.nn.linear import Linear
from torchnerv.nn.overrides import hooks_of, ignores_its_module, name_of, replaced_methods

OUR_LAYERS: dict[type[nn.Module], type[BinaryLayer]] = {
    nn.Conv2d: Conv2d,
    nn.Conv1d: Conv1d,
    nn.Linear: Linear,
}
"""For each of torch's layers that can be binary, ours that extends it."""


def own_code(layer: BinaryLayer) -> list[str]:
    """Return the names of the methods by which a layer's class computes something of its own."""
    kind, ours = type(layer), next(k for k in OUR_LAYERS.values() if isinstance(layer, k))
    names = [n for n in ("forward", "__call__") if getattr(kind, n) is not getattr(ours, n)]
    return names if ours is Linear or convolves_as_torch(layer) else [*names, "convolution"]


def packable_layers(model: nn.Module) -> list[BinaryLayer]:
    """Return a model's layers with binary weights whose classes compute nothing of their own."""
    ours = (module for module in model.modules() if isinstance(module, BinaryLayer))
    return [layer for layer in ours if layer.binary and not own_code(layer)]


def require_packable(layer: BinaryLayer) -> None:
    """Refuse a layer whose packed form would compute something else."""
    if not layer.binary:
        raise ValueError(f"{layer} has float weights, so it cannot be packed: set binary=True")
    if "weight" in vars(layer):
        raise ValueError(
            f"a hook computes the weight of {layer}, so that may be stale: remove it first, or "
            "use torch.nn.utils.parametrizations"
        )
    if own := own_code(layer) + replaced_methods(layer):
        raise ValueError(
            f"{layer} has a {own[0]} of its own, which a packed layer cannot run: remove it, or "
            "move its work into a module around the layer"
        )
    if using := [hook for hook in hooks_of(layer) if not ignores_its_module(hook)]:
        raise ValueError(
            f"the hook {name_of(using[0])} uses its module, {layer}, whose weights a packed layer "
            "does not have: remove it first, or let it use only the input and the output"
        )
    if layer.norm is not None and (hooks := hooks_of(layer.norm)):
        raise ValueError(
            f"the batch norm of {layer} is folded into it, so its hook {name_of(hooks[0])} could "
            "not run: remove it first"
        )


@torch.no_grad()
def folded(layer: BinaryLayer, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return each filter's scale and bias after the layer's batch norm, in float64."""
    bias = torch.zeros_like(scale) if layer.bias is None else layer.bias.double()
    norm: Any = layer.norm
    if norm is None:
        return scale, bias
    factor, shift = torch.ones_like(scale), torch.zeros_like(scale)
    if not isinstance(norm, nn.Identity):
        if getattr(norm, "running_var", None) is None or norm.weight is None:
            raise ValueError(
                f"only a batch norm with torch's defaults can be folded in, not {norm}"
            )
        factor = norm.weight.double() * (norm.running_var.double() + norm.eps).rsqrt()
        shift = norm.bias - norm.running_mean * factor
    if type(norm) not in (nn.BatchNorm1d, nn.BatchNorm2d, nn.Identity) or replaced_methods(norm):
        _require_affine(norm, factor, shift, layer.weight.dim())
    return scale * factor, bias * factor + shift


def _require_affine(norm: nn.Module, factor: Tensor, shift: Tensor, axes: int) -> None:
    """Refuse a norm whose own code gives other values than a batch norm's."""
    x = torch.linspace(-100, 100, 11).to(factor)[:, None].expand(-1, len(factor))
    x, expected = (rows[(..., *[None] * (axes - 2))] for rows in (x, x * factor + shift))
    if replaced_methods(norm) or not (
        x.is_meta or torch.allclose(copy.deepcopy(norm).double().eval()(x.clone()), expected)
    ):
        raise ValueError(f"{norm} has a forward of its own, so it cannot be folded in")
