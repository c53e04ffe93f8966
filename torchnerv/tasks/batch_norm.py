"""Training on a batch of one row, as an epoch's last can be."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@contextmanager
def running_statistics_for_single_values(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Let each batch norm that gets one value for each channel use its running statistics.

    One value has no variance, so torch would refuse it. This yields the list of those norms.
    """
    switched: list[nn.Module] = []

    def switch(norm: nn.Module, arguments: Any) -> None:
        if norm.training and arguments and arguments[0].numel() == arguments[0].shape[1]:
            switched.append(norm.eval())
            undo.callback(norm.train)

    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, _NORMS):
                undo.enter_context(module.register_forward_pre_hook(switch))
        yield switched
