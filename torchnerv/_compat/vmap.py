"""What `torch.vmap` knows of an operator."""

from typing import Any

import torch

_KEYS = "FuncTorchBatched", "FuncTorchBatchedDecomposition"


def has_batching_rule(op: Any) -> bool:
    """Whether it can apply an operator to a whole batch. Otherwise it loops, with a warning."""
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in _KEYS)
