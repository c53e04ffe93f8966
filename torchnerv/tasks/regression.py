"""Learning real targets of any size, with the loss and the outputs in the targets' own units."""

from typing import Any

import torch
from torch import Tensor, nn

from torchnerv.errors import UserError
from torchnerv.models.output_units import denormalize_of
from torchnerv.serialization.metadata import SpeechFacts
from torchnerv.serialization.torch_losses import loss_option, torch_class

_DISTANCES = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)
_OUT_OF_REACH = 1000  # times the size of a model's first outputs


def is_distance(loss: Any) -> bool:
    """Say whether a loss compares outputs with targets of the same units."""
    return torch_class(loss) in _DISTANCES


def _slope(loss: Any, error: Tensor) -> Tensor:
    """Return the derivative of such a loss at that error, up to a constant factor."""
    kind = torch_class(loss)
    if kind is nn.MSELoss:
        return error
    if kind is nn.HuberLoss:
        return error.clamp(max=loss_option(loss, "delta", 1.0))
    if kind is nn.SmoothL1Loss and (beta := loss_option(loss, "beta", 1.0)):
        return (error / beta).clamp(max=1)
    return torch.ones_like(error)


def with_standard_gradient(outputs: Tensor, std: Tensor, loss: Any) -> Tensor:
    """Return the same values, from which the weights get the gradient of standardised targets.

    Without this, the column with the largest deviation would decide all that the model learns, and
    a learning rate or a clipping norm would hold for only one size of targets.
    """
    fixed = outputs.detach()
    return fixed + (outputs - fixed) / (std * _slope(loss, std))


def require_within_reach(outputs: Tensor, facts: SpeechFacts) -> None:
    """Refuse targets that an optimizer would need too many steps to move the outputs to."""
    assert facts.target_mean is not None
    assert facts.target_std is not None
    size = float((facts.target_mean.abs() + facts.target_std).max())
    if size > _OUT_OF_REACH * max(1, float(outputs.detach().abs().max())):
        raise UserError(
            f"the targets reach {size:,.0f}, which is too far from the model's outputs to be "
            f"learnt: end the model with torchnerv.nn.Denormalize({facts.outputs})"
        )


def fill_in_denormalize(model: nn.Module, weights: dict[str, Tensor], prefix: str) -> None:
    """Make weights that were saved before `add_denormalize` fit, with their outputs unchanged."""
    if (layer := denormalize_of(model)) is None:
        return
    for name, module in model.named_modules(prefix=prefix):
        if module is layer and f"{name}.std" not in weights:
            parent = name.rpartition(".")[0]
            if f"{parent}.weight" in weights:
                for key in [key for key in weights if key.startswith(f"{parent}.")]:
                    weights[f"{parent}.0{key.removeprefix(parent)}"] = weights.pop(key)
                weights[f"{name}.mean"] = torch.zeros_like(layer.mean)
                weights[f"{name}.std"] = torch.ones_like(layer.std)
