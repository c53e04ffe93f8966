from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class Operations(TorchDispatchMode):
    """Records the shapes of all products, the bytes of all new storage, and the devices used."""

    def __init__(self):
        super().__init__()
        self.products, self.bytes, self.devices = Counter(), 0, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator in (aten.mm.default, aten.addmm.default, aten.addmm_.default):
            self.products[(*args[-2].shape, args[-1].shape[1])] += 1
        tensors = filter(torch.is_tensor, tree_leaves((args, result)))
        self.devices.update(t.device.type for t in tensors if t.dim())
        given, made = (
            {
                t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
                for t in tree_leaves(tree)
                if torch.is_tensor(t)
            }
            for tree in (args, result)
        )
        self.bytes += sum(size for place, size in made.items() if place not in given)
        return result
