"""Torch's own losses, whether they come as modules, as functions or as partials of those."""

import inspect
from functools import partial
from typing import Any

from torch import nn

from torchnerv._compat.modules import uncompiled

FUNCTIONS: dict[str, type[nn.Module]] = {
    "binary_cross_entropy": nn.BCELoss,
    "binary_cross_entropy_with_logits": nn.BCEWithLogitsLoss,
    "cross_entropy": nn.CrossEntropyLoss,
    "hinge_embedding_loss": nn.HingeEmbeddingLoss,
    "huber_loss": nn.HuberLoss,
    "kl_div": nn.KLDivLoss,
    "l1_loss": nn.L1Loss,
    "mse_loss": nn.MSELoss,
    "multi_margin_loss": nn.MultiMarginLoss,
    "multilabel_margin_loss": nn.MultiLabelMarginLoss,
    "multilabel_soft_margin_loss": nn.MultiLabelSoftMarginLoss,
    "nll_loss": nn.NLLLoss,
    "poisson_nll_loss": nn.PoissonNLLLoss,
    "smooth_l1_loss": nn.SmoothL1Loss,
    "soft_margin_loss": nn.SoftMarginLoss,
}
"""The losses of `torch.nn.functional` that take outputs and targets, each with its module."""

_BY_FUNCTION = {getattr(nn.functional, name): kind for name, kind in FUNCTIONS.items()}
_BY_FORWARD = {kind.forward: kind for kind in FUNCTIONS.values()}


def torch_class(loss: Any) -> type[nn.Module] | None:
    """Return the class of `torch.nn` that computes this loss, or None for one of the user's own."""
    if isinstance(loss, nn.Module):
        return _BY_FORWARD.get(inspect.getattr_static(type(uncompiled(loss)), "forward"))
    function = loss.func if isinstance(loss, partial) else loss
    return _BY_FUNCTION.get(function) if inspect.isfunction(function) else None


def loss_option(loss: Any, name: str, default: Any = None) -> Any:
    """Return a setting such as `ignore_index`: a module's attribute, or a partial's keyword."""
    if isinstance(loss, partial):
        return loss.keywords.get(name, default)
    return getattr(loss, name, default)
