"""Lets a step be tried on the user's own modules without leaving a mark. A side effect is refused:
one on a tensor before it happens, and one on a Python object by undoing it."""

import pickle
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchnerv._compat import READ_SCALAR, written_arguments
from torchnerv.ops.fused.cell import Unsupported, subject
from torchnerv.ops.fused.recorder import Recorder
from torchnerv.utils.trees import mapped

_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_HOOKS = {Tensor.register_hook, Tensor.retain_grad}
_CONTAINERS = list, dict, set, deque


class Calls(TorchFunctionMode):
    """Lists the torch functions that Python calls, and refuses those that the dispatcher misses."""

    def __init__(self, batch: int) -> None:
        super().__init__()
        self.functions, self._batch = list[Any](), batch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READERS or func == Tensor.data.__set__:  # type: ignore[attr-defined]
            name = func.__name__.replace("__set__", "data")
            raise Unsupported(f"{subject()} reaches a tensor's values from Python ({name})")
        if func in _HOOKS:
            raise Unsupported(f"{subject()} puts a hook on a tensor ({func.__name__})")
        self.functions.append(func)
        own = self._linear if func is F.linear and args else func
        return own(*args, **(kwargs or {}))

    def _linear(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """PyTorch's would merge the batch with any further axes."""
        if x.dim() <= 2:
            return F.linear(x, *args, **kwargs)
        axis = int(len(x) == self._batch)
        return torch.stack([self._linear(part, *args, **kwargs) for part in x.unbind(axis)], axis)


class PureRecorder(Recorder):
    """For operations that depend on their arguments alone, and write only into each other's."""

    def __init__(self, weights: dict[str, Tensor], others: Iterable[Tensor]) -> None:
        super().__init__([*weights.values(), *others])
        self._weights = weights

    def _require_own(self, written: Tensor, name: str) -> None:
        storage = written.untyped_storage()
        for key, weight in self._weights.items():
            if weight.untyped_storage() is storage:
                deed = f"changes its {key.rpartition('.')[2]}"
                deed = deed.replace("changes its num_batches_tracked", "uses batch statistics")
                raise Unsupported(f"{subject()} {deed} ({name})")
        self.node(written)
        if any(n.op is None and n.example.untyped_storage() is storage for n in self.nodes):
            raise Unsupported(f"{subject()} changes a tensor outside it ({name})")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tags = op.overloadpacket.__name__, op.tags
        if torch.Tag.nondeterministic_seeded in tags:
            raise Unsupported(f"{subject()} draws random numbers, as dropout does ({name})")
        if torch.Tag.data_dependent_output in tags:
            name = "item or bool" if op.overloadpacket is READ_SCALAR else name
            raise Unsupported(f"{subject()} has data-dependent control flow ({name})")
        if torch.Tag.dynamic_output_shape in tags:
            raise Unsupported(f"{subject()} selects by a tensor or a list ({name})")
        if name == "native_batch_norm" and args[5]:
            raise Unsupported(f"{subject()} uses batch statistics ({name})")
        for position, keyword in written_arguments(op):
            given = args[position] if position < len(args) else (kwargs or {}).get(keyword)
            mapped(lambda tensor: self._require_own(tensor, name), Tensor, given)
        return super().__torch_dispatch__(op, types, args, kwargs)


def _entries(container: Any) -> set[tuple[Any, int]]:
    pairs = container.items() if isinstance(container, dict) else enumerate(container)
    return {(key, id(entry)) for key, entry in pairs}


def _containers(held: Sequence[Any]) -> Iterator[Any]:
    """Those among the objects, their attributes, and those among their attributes."""
    for item in held:
        if isinstance(item, _CONTAINERS):
            yield item
        elif isinstance(own := getattr(item, "__dict__", None), dict):
            yield own
            yield from (entry for entry in own.values() if isinstance(entry, _CONTAINERS))


def _generators(held: Sequence[Any]) -> list[Any]:
    own = [getattr(x, "_bit_generator", x) for x in held if not isinstance(x, _CONTAINERS)]
    found = [x for x in own if isinstance(x, random.Random | np.random.BitGenerator)]
    return [*found, random.random.__self__, np.random.get_bit_generator()]  # type: ignore[attr-defined]


@contextmanager
def unchanged(held: Sequence[Any], generators: bool) -> Iterator[None]:
    """Watches those objects, and if `generators` the random ones of Python and NumPy."""
    containers = [(item, item.copy()) for item in _containers(held)]
    states = [(g, g.__getstate__()) for g in (_generators(held) if generators else ())]
    faults = []
    try:
        yield
    finally:
        for generator, state in states:
            if pickle.dumps(generator.__getstate__()) != pickle.dumps(state):
                generator.__setstate__(state)
                faults.append("a layer draws random numbers in Python or NumPy")
        for item, was in containers:
            if changed := _entries(item) ^ _entries(was):
                what = changed.pop()[0] if isinstance(item, dict) else f"a {type(item).__name__}"
                faults.append(f"a layer changes an attribute or an object that it holds ({what})")
                item.clear()
                item.update(was) if isinstance(item, dict | set) else item.extend(was)
    if faults:
        raise Unsupported(faults[0])
