"""A second device for a machine without one. It computes real values, in the host's memory.

Like a GPU it refuses to mix its tensors with the host's, and it counts what a GPU would pay for:

- A launch is an operation on it that is neither a view nor a mere allocation, or a copy to or from
  it. A call of cuDNN is one, and so are its backward pass, a Triton kernel, and the replay of a
  CUDA graph.
- A wait is whatever stops the host until the device's queue is empty: reading a value, a result
  whose shape depends on values, or a copy from the host that is not `non_blocking`.

Importing this changes torch for the whole process, so tests do that in a process of their own.
The device is `"standin"`, which is also the name of Lightning's accelerator and strategy for it.
"""

import os
import threading
import traceback
from collections import Counter
from functools import partial
from typing import Any

os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

import torch
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.strategies import SingleDeviceStrategy, StrategyRegistry
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

from torchnerv._compat.modes import autograd_within_operator
from torchnerv.compiler.backends.triton import chip, code, render, replay, strategy
from torchnerv.compiler.frontend import trust
from torchnerv.ops.rnn.cudnn import support

trust.TRUSTED.add(__name__)  # else its counting would pass for a side effect of a step

NAME = "standin"
backend_registration._setup_privateuseone_for_python_backend(NAME)
torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16]
DEVICE, HOST = torch.device(NAME, 0), torch.device("cpu")
aten = torch.ops.aten

launches: Counter[str] = Counter()
"""By operation, since it was last cleared. The buffers' reading threads are not counted."""
waits: Counter[str] = Counter()
"""By operation and the line that caused it."""

_replaying: list[Any] = []
_ON_HOST = torch.DispatchKeySet(torch.DispatchKey.CPU)
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SHARING = {
    "set_",
    "_unsafe_view",
    "unsafe_split",
    "unsafe_split_with_sizes",
}  # views in all but name


def _count(name: str, wait: bool = False) -> None:
    if _replaying or threading.current_thread().name.startswith("torchnerv-read-ahead"):
        return
    launches[name] += name not in _ALLOCATIONS
    if wait:
        frames = [f for f in traceback.extract_stack() if "/torch/" not in f.filename]
        frame = next((f for f in reversed(frames) if f.filename != __file__), frames[-1])
        waits[f"{name} at {frame.filename}:{frame.lineno}"] += 1


def _point(tensor: Tensor, at: Tensor) -> Tensor:
    """Make a tensor of the device an alias of one on the host."""
    host = at.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host  # which it keeps alive
    setter = aten.set_.source_Storage_storage_offset
    return setter.redispatch(_ON_HOST, tensor, storage, at.storage_offset(), at.shape, at.stride())


def _as_device(host: Any) -> Any:
    if not isinstance(host, Tensor):
        return host
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _as_host(value: Any) -> Any:
    if isinstance(value, torch.device):
        return HOST
    if not isinstance(value, Tensor) or value.is_cpu:
        return value
    host, storage = torch.empty(0, dtype=value.dtype, device=HOST), value.untyped_storage()
    if not hasattr(storage, "host"):
        return host.reshape(value.shape)
    return host.set_(storage.host, value.storage_offset(), value.shape, value.stride())


def _must_wait(op: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> bool:
    if name in ("_to_copy", "copy_"):
        source = tensors[-1].device
        target = tensors[0].device if name == "copy_" else kwargs.get("device") or source
        later = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        return source.type != target.type and not (later and source == HOST)
    if name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        if tensors[0].is_cpu:
            raise RuntimeError(f"{op} got indices on {DEVICE} for a tensor on the host")
        return any(index.is_cpu or index.dtype in (torch.bool, torch.uint8) for index in indices)
    if any(tensor.is_cpu and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"{op} expected all tensors on one device, but got {DEVICE} and cpu")
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*op.tags})


def _kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    name, leaves = op.overloadpacket.__name__, tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    _count(name, _must_wait(op, name, args, kwargs, tensors))
    aliases = {id(tensor): _as_host(tensor) for tensor in tensors}
    on_host = tree_map(
        lambda x: aliases[id(x)] if isinstance(x, Tensor) else _as_host(x), (args, kwargs)
    )
    result = op(*on_host[0], **on_host[1])
    if kwargs.get("device") == HOST:
        return result
    for tensor in tensors:  # an `out=` argument may have been resized
        if (alias := aliases[id(tensor)]).shape != tensor.shape:
            _point(tensor, alias)
    given = {id(aliases[id(tensor)]): tensor for tensor in tensors}
    return tree_map(lambda x: given[id(x)] if id(x) in given else _as_device(x), result)


def _view(op: Any, *args: Any, **kwargs: Any) -> Any:
    """The host's kernels for views touch no memory, so they serve any device."""
    return op.redispatch(_ON_HOST, *args, **kwargs)


def _register(library: torch.library.Library) -> None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if space != "aten" or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        op = getattr(getattr(aten, name), overload or "default")
        if (
            not (op.is_view or name in _SHARING or torch.Tag.inplace_view in op.tags)
            or name == "resize_"
        ):
            library.impl(op, partial(_kernel, op), "PrivateUse1")
        elif has_kernel(full_name, "CPU"):
            library.impl(op, partial(_view, op), "PrivateUse1")


_LIBRARY = torch.library.Library("aten", "IMPL")
_register(_LIBRARY)


class _Generator(torch.Generator):
    """The device draws with the host's generators, so that both give the same batches."""

    def __new__(cls, device: Any = HOST) -> Any:
        return torch._C.Generator(HOST)


class _Cudnn(torch.autograd.Function):
    """torch's recurrent layers for the CPU, as one launch each way."""

    @staticmethod
    def forward(ctx: Any, run: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        if any(tensor.is_cpu for tensor in tensors):
            raise RuntimeError("cuDNN got a tensor on the host")
        _count("cudnn")
        ctx.leaves = [_as_host(tensor).requires_grad_() for tensor in tensors]
        with torch.enable_grad():
            ctx.results = run(*ctx.leaves)
        return tuple(_as_device(result.detach().clone()) for result in ctx.results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        _count("cudnn_backward")
        given = [_as_host(cotangent) for cotangent in cotangents]
        found = torch.autograd.grad(ctx.results, ctx.leaves, given, retain_graph=True)
        return None, *map(_as_device, found)


def _recurrent(on_host: Any, input: Tensor, *rest: Any) -> Any:
    if input.is_cpu:
        return on_host(input, *rest)
    sizes = () if isinstance(rest[2], bool) else rest[:1]
    hx, weights, *options = rest[len(sizes) :]
    state = [hx] if isinstance(hx, Tensor) else hx

    def run(x: Tensor, *own: Tensor) -> Any:
        first = own[0] if len(state) == 1 else own[:2]
        return on_host(x, *sizes, first, own[len(state) :], *options)

    return _Cudnn.apply(run, input, *state, *weights)


def _flatten_weights(tensors: list[Tensor], *_: Any) -> Tensor:
    sizes = [tensor.numel() for tensor in tensors]
    buffer = tensors[0].new_zeros(sum(sizes))
    for tensor, slot in zip(tensors, buffer.split(sizes), strict=True):
        tensor.data = slot.view_as(tensor)
    return buffer


torch.Generator, torch._cudnn_rnn_flatten_weight = _Generator, _flatten_weights
for _name in ("gru", "lstm", "rnn_tanh", "rnn_relu"):
    setattr(torch, _name, partial(_recurrent, getattr(torch, _name)))
support._dtypes = lambda device: (torch.float32, torch.float64) * (device.type == NAME)


def _launch(kernel: code.Code, grid: Any, arguments: Any, run: Any = code.Code.launch) -> None:
    """Run a Triton kernel in the interpreter."""
    tensors = [arguments[name] for name, dtype in kernel.parameters.items() if dtype]
    if on_device := [x for x in tensors if not x.is_cpu]:
        if len(on_device) < len(tensors):
            raise RuntimeError("a Triton kernel got a tensor on the host")
        _count("triton")
    run(kernel, grid, {name: _as_host(arguments[name]) for name in kernel.parameters})


class _Graph:
    def __init__(self, device: torch.device, warm_up: Any, work: Any) -> None:
        self._work = work
        warm_up()

    def replay(self) -> None:
        _count("graph")
        _replaying.append(self)
        try:
            self._work()
        finally:
            _replaying.pop()


code.Code.launch, replay.captured, replay.stream_of = _launch, _Graph, lambda device: None
chip.is_default_on = replay.has_graphs = lambda device: device.type == NAME


# The interpreter takes as long for one row as for many, and their number changes no count.
strategy.Strategy.rows, render.tile_elements = lambda *_: 32, lambda _: 2**19


def _lstm_cell(x: Tensor, h: Tensor, c: Tensor, b_x: Any = None, b_h: Any = None) -> Any:
    """The operator that `nn.LSTMCell` calls on any device but the host, after its products."""
    gates = x + h if b_x is None else x + h + b_x + b_h
    i, f, g, o = gates.chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c, gates


def _lstm_cell_backward(d_h: Any, d_c: Any, c: Tensor, _: Tensor, gates: Tensor, bias: bool) -> Any:
    pairs = [(k, given) for k, given in enumerate((d_h, d_c)) if given is not None]
    d_gates, d_c = _pulled_back(lambda x, c: _lstm_cell(x, 0, c), (gates, c), pairs)
    return d_gates, d_c, d_gates.sum(0)


def _gru_cell(x: Tensor, by_h: Tensor, h: Tensor, b_x: Any = None, b_h: Any = None) -> Any:
    x, by_h = (x, by_h) if b_x is None else (x + b_x, by_h + b_h)
    (x_r, x_z, x_n), (h_r, h_z, h_n) = x.chunk(3, 1), by_h.chunk(3, 1)
    n = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return torch.lerp(n, h, (x_z + h_z).sigmoid()), torch.cat([x, by_h, h], 1)


def _gru_cell_backward(d_h: Tensor, kept: Tensor, bias: bool) -> Any:
    found = _pulled_back(_gru_cell, kept.split(3 * d_h.shape[1], 1), [(0, d_h)])
    return *found, found[0].sum(0), found[1].sum(0)


def _pulled_back(function: Any, tensors: Any, cotangents: list[tuple[int, Tensor]]) -> Any:
    with autograd_within_operator(), torch.enable_grad():
        results = function(*(leaves := [x.detach().requires_grad_() for x in tensors]))
        pairs = [(results[k], given) for k, given in cotangents]
        return torch.autograd.grad([y for y, _ in pairs], leaves, [g for _, g in pairs])


_ON_CPU = torch.library.Library("aten", "IMPL")
_ON_CPU.impl("_thnn_fused_lstm_cell", _lstm_cell, "CPU")
_ON_CPU.impl("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward, "CPU")
_ON_CPU.impl("_thnn_fused_gru_cell", _gru_cell, "CPU")
_ON_CPU.impl("_thnn_fused_gru_cell_backward", _gru_cell_backward, "CPU")


class _Accelerator(Accelerator):
    def setup_device(self, device: torch.device) -> None:
        """It needs no set-up."""

    def teardown(self) -> None:
        """It holds nothing to release."""

    name = staticmethod(lambda: NAME)
    is_available = staticmethod(lambda: True)
    auto_device_count = staticmethod(lambda: 1)
    parse_devices = staticmethod(lambda devices: 1)
    get_parallel_devices = staticmethod(lambda devices: [DEVICE])


AcceleratorRegistry.register(NAME, _Accelerator)
StrategyRegistry.register(NAME, SingleDeviceStrategy, device=DEVICE)
