"""The modes of torch: transforms, tracing, dispatch and the compiler."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)

Function = TypeVar("Function", bound=Callable[..., Any])


def transforms_active() -> bool:
    """Whether `torch.func` or forward-mode AD is on. A custom gradient would be lost under them."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def tracing_with_proxies() -> bool:
    """Whether `make_fx` is recording."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def tracing_with_fakes() -> bool:
    """Whether tensors are being faked or functionalised, as they are within the compiler."""
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.FUNCTIONAL))


def in_dispatch_mode() -> bool:
    """Whether a `TorchDispatchMode` wants to see each operation."""
    return torch._C._len_torch_dispatch_stack() > 0


def in_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is on, other than that of a default device."""
    if not torch._C._len_torch_function_stack():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__module__ != "torch.utils._device" for mode in modes)


def counting_flops() -> bool:
    """Whether a `FlopCounterMode` is on. Importing its module would load Triton."""
    if torch.compiler.is_compiling() or not in_dispatch_mode():
        return False
    homes = (type(mode).__module__ for mode in _get_current_dispatch_mode_stack())
    return "torch.utils.flop_counter" in homes


def saving_with_hooks() -> bool:
    """Whether autograd hands what it saves to hooks, as it does under checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def keeps_graph() -> bool:
    """Whether the running backward pass leaves its graph for another, as `retain_graph` does."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def may_be_checkpointed() -> bool:
    """Whether this may be either pass of a checkpoint, which must both draw the same numbers."""
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return in_function or in_backward() or saving_with_hooks()


def autocasting_anywhere() -> bool:
    """Whether autocast is on for any device, which is quicker to ask than for one."""
    return torch._C._is_any_autocast_enabled()


def ambient_modes() -> tuple[Any, ...]:
    """Return the settings by which the same code may reach other operators, or do more."""
    casts = autocasting_anywhere() and [
        (torch.is_autocast_enabled(own), torch.get_autocast_dtype(own)) for own in ("cpu", "cuda")
    ]
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch._C._len_torch_function_stack() and torch.get_default_device(),
        torch.get_num_threads(),
        torch._C._get_deterministic_algorithms(),
        torch.distributions.Distribution._validate_args,
        torch.cuda._initialized and torch.cuda.is_current_stream_capturing(),
        *(casts or ()),
    )


def products_may_use_tf32() -> bool:
    """Whether torch's settings let a matrix product on a GPU round its factors to TF32."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def constant_when_compiled(function: Function) -> Function:
    """Do what `torch.compiler.assume_constant_result` does, without importing the compiler."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


@contextmanager
def uncached_weights() -> Iterator[None]:
    """Suspend `parametrize.cached()`, which would keep a weight that a mere try has computed."""
    depth, parametrize._cache_enabled = parametrize._cache_enabled, 0
    try:
        yield
    finally:
        parametrize._cache_enabled += depth


_AUTOCAST_KEYS = reduce(
    torch.DispatchKeySet.add,
    (key for name, key in torch.DispatchKey.__members__.items() if name.startswith("Autocast")),
    torch.DispatchKeySet(torch.DispatchKey.Undefined),
)


def autograd_within_operator() -> AbstractContextManager[Any]:
    """Switch autograd back on inside a custom operator, where the dispatcher has it off.

    A compiled graph's first call runs under a dispatch mode, which has also switched off `vmap`
    and the conjugation of complex views. Those come back too. Autocast stays as it is.
    """
    excluded = torch._C._dispatch_tls_local_exclude_set() & _AUTOCAST_KEYS
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


@contextmanager
def without_modes(examples: Sequence[Tensor]) -> Iterator[None]:
    """Step out of the compiler's tracing, and into the mode of its fake `examples`."""
    mode = getattr(next(iter(examples), None), "fake_mode", nullcontext())
    with _disable_current_modes(), mode, unknown_numbers_allowed(examples):
        yield


def unknown_numbers_allowed(examples: Sequence[Any]) -> AbstractContextManager[Any]:
    """Return a context in which `item()` on fake tensors need not show in an operator's results."""
    mode = torch._guards.detect_fake_mode(examples)
    shapes = mode and mode.shape_env
    return shapes.ignore_fresh_unbacked_symbols() if shapes else nullcontext()


class Unrecorded:
    """A context in which no mode of torch sees the calls, and gradients are on or off."""

    __slots__ = ("_before", "_dispatch", "_function", "_grad_enabled")

    def __init__(self, grad_enabled: bool) -> None:
        self._grad_enabled = grad_enabled

    def __enter__(self) -> None:
        self._function = torch._C.DisableTorchFunction()
        self._dispatch = torch._C._DisableTorchDispatch()
        self._function.__enter__()
        self._dispatch.__enter__()
        self._before = torch.is_grad_enabled()
        torch._C._set_grad_enabled(self._grad_enabled)

    def __exit__(self, *error: Any) -> None:
        torch._C._set_grad_enabled(self._before)
        self._dispatch.__exit__(*error)
        self._function.__exit__(*error)


class DispatchMode(TorchDispatchMode):
    """Sees every operation that reaches the dispatcher, without importing the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first operation would import the compiler, to switch it off


def backward_inputs() -> list[Any]:
    """Return the `inputs` of the backward passes that are running. A GPU's have other threads."""
    calls = torch.autograd.grad.__code__, torch.autograd.backward.__code__
    frames = (x for top in sys._current_frames().values() for x, _ in traceback.walk_stack(top))
    return [x.f_locals.get("inputs") for x in frames if any(x.f_code is own for own in calls)]
