"""The short way to a `Stream`, for a call that differs from the one before only in its values.

Checking a call in Python takes many times as long as a small layer's step. So a module's last such
call is remembered, and one native test says whether the next is like it.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, empty_like, nn
from torch.fx import Proxy

from torchnerv._compat.modes import in_dispatch_mode, transforms_active
from torchnerv._compat.recurrent import parameter_picker
from torchnerv._compat.tensors import tensor_guard
from torchnerv.nn.recurrent.parameters import GATES, backend_of, weights_of
from torchnerv.ops.rnn import dispatch, stream
from torchnerv.ops.rnn.call import Call
from torchnerv.ops.rnn.cells import CELLS, Weights
from torchnerv.utils.transfer import traced

Shortcut = Callable[[Any, Any, Any, Any], Any]
"""Takes a module, its input, state and resets. Returns its output and state, or else None."""

_MOST_MODULES = 1024
_SHORTCUTS: dict[int, Shortcut] = {}  # by a module's id, which only serves as a hint
_OPTIONS = "__class__", "backend", "mode", "reset_after", "bias_gates", "_all_weights"
_OPTIONS_OF_LAYERS = *_OPTIONS, "batch_first", "dropout", "training"


def streamed(module: Any, input: Any, hx: Any, resets: Any) -> Any:
    """Return the output and the state if the call is like the module's last short one."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return None
    shortcut = _SHORTCUTS.get(id(module))
    return shortcut and shortcut(module, input, hx, resets)


def _present(weights: Sequence[Weights]) -> list[Tensor]:
    return [tensor for layer in weights for tensor in layer if tensor is not None]


def _weight_getter(module: Any, weights: list[Tensor]) -> Callable[[Any], Sequence[Tensor]]:
    pick = parameter_picker(module)
    if module.bias_gates == GATES and [*map(id, pick(module))] == [*map(id, weights)]:
        return pick
    return lambda module: _present(weights_of(module))


def _is_plain(tensor: Any, dtype: torch.dtype) -> bool:
    """Whether a kernel can read it as it is."""
    known = type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == dtype and tensor.is_cpu
    return known and not tensor.is_neg() and tensor.data_ptr() != 0


def _fit(call: Call, widths: list[int]) -> bool:
    """Whether the weights have the shapes that the module's options promise."""
    inputs, stacked = call.weights[0].w_ih.shape[-1], call.weights[0].w_hh.shape[0]
    gates, fits = CELLS[call.cell].gates, call.has_ids or call.input.shape[2] == inputs
    for k, weights in enumerate(call.weights):
        rows = (stacked, widths[0] if k else inputs), (gates * widths[-1], widths[0])
        shapes = *rows, (stacked,), (stacked,), (widths[0], widths[-1])
        fits &= all(x is None or x.shape == own for x, own in zip(weights, shapes, strict=True))
    return fits


def start_stream(
    module: Any, call: Call, input: Any, hx: Any, resets: Any, results: Callable[..., Any]
) -> Any:
    """Run a checked call by a `Stream` if it is one for that, and remember how. Else return None.

    Args:
        input, hx, resets: As the caller has passed them.
        results: Takes an output and a state in the standard form, and returns them in the caller's.
    """
    if traced() or not stream.is_short(call) or in_dispatch_mode() or call.per_sample:
        return None
    if dispatch.choose(backend_of(module), call)[0] != "cpu":
        return None
    is_pair, dtype, weights = call.mode == "LSTM", call.hx.dtype, _present(call.weights)
    width = call.weights[0].w_hh.shape[1]
    output, zeros = results(call.hx.new_empty(*call.input.shape[:2], width), call.hx * 0)
    zeros = [torch.zeros_like(x) for x in (zeros if is_pair else [zeros])]
    parts = zeros if hx is None else [*hx] if is_pair else [hx]
    masks = [] if resets is None else [resets]
    if not (
        _is_plain(input, call.input.dtype)
        and (call.has_ids or input.stride(-1) == 1)
        and all(_is_plain(x, dtype) and x.is_contiguous() for x in (*parts, *weights))
        and all(_is_plain(x, torch.bool) for x in masks)
        and _fit(call, [x.shape[-1] for x in zeros])
    ):
        return None

    run, is_alike = stream.Stream(call).run, tensor_guard([input, *parts, *weights, *masks])
    names = _OPTIONS_OF_LAYERS if isinstance(module, nn.RNNBase) else _OPTIONS
    options_of = attrgetter(*(name for name in names if hasattr(module, name)))
    threads = torch.get_num_threads()
    options, weights_now = options_of(module), _weight_getter(module, weights)
    ids, h_like, c_like = call.has_ids and call.weights[0].w_ih.shape[1], zeros[0], zeros[-1]

    def finish(tensors: Sequence[Tensor]) -> Any:
        if ids and not 0 <= min(values := tensors[0].flatten().tolist()) <= max(values) < ids:
            return None
        y, h = empty_like(output), empty_like(h_like)
        if is_pair:
            run(y, h, c := empty_like(c_like), *tensors)
            return y, (h, c)
        run(y, h, *tensors)
        return y, h

    def shortcut(module: Any, input: Any, hx: Any, resets: Any) -> Any:
        try:
            if options_of(module) != options or torch.get_num_threads() != threads:
                return None
            if transforms_active() or in_dispatch_mode() or type(input) is Proxy:
                return None
            if hx is None or is_pair:
                tensors = input, *(zeros if hx is None else hx), *weights_now(module)
            else:
                tensors = input, hx, *weights_now(module)
            if resets is not None:
                tensors = *tensors, resets
            if not is_alike(*tensors):
                return None
        except (AttributeError, KeyError, TypeError):  # the long way says what is wrong
            return None
        return finish(tensors)

    if len(_SHORTCUTS) >= _MOST_MODULES:
        _SHORTCUTS.clear()
    _SHORTCUTS[id(module)] = shortcut
    return finish([input, *parts, *weights, *masks])
