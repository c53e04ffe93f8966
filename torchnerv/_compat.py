"""Every private name of torch or Lightning that torchnerv uses.

They can move in any release. So no other module touches one, and `tests/test_compat.py` checks
that each still does its job. Importing this loads torch alone.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import update_wrapper
from operator import itemgetter
from types import FunctionType
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.nn.utils import parametrize
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)

Function = TypeVar("Function", bound=Callable[..., Any])

pytree = _pytree

_CUDNN_MODES = "RNN_RELU", "RNN_TANH", "LSTM", "GRU"

# Modes of torch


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


def counting_flops() -> bool:
    """Whether a `FlopCounterMode` is on. Importing its module would load Triton."""
    if torch.compiler.is_compiling() or not in_dispatch_mode():
        return False
    homes = (type(mode).__module__ for mode in _get_current_dispatch_mode_stack())
    return "torch.utils.flop_counter" in homes


def saving_with_hooks() -> bool:
    """Whether autograd hands what it saves to hooks, as it does under checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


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


@contextmanager
def autograd_within_operator() -> Iterator[None]:
    """Switch autograd back on inside a custom operator, where the dispatcher has it off."""
    exclude, keys = torch._C._SetExcludeDispatchKeyGuard, torch.DispatchKey
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False):
        yield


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


def traced_apart(replacement: Callable[..., Any], function: Callable[..., Any], *args: Any) -> Any:
    """Have Dynamo trace a function into a graph of its own, and run `replacement(graph)` for it.

    If the function cannot be traced, `replacement` gets the function itself.
    """
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper

    return dynamo_bypassing_wrapper(replacement, function, *args)


@constant_when_compiled
def python_draws() -> int:
    """Return how many calls of Python's `random` Dynamo has met so far in the graph it traces."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    with suppress(AttributeError):  # outside Dynamo
        return len(InstructionTranslator.current_tx().output.random_calls)
    return 0


def break_graph(cause: str) -> None:
    """Have Dynamo give up the function that it traces, which then runs as it is."""
    torch._dynamo.graph_break(cause)


def loop_operator(step: Callable[..., Any], init: Any, xs: Any) -> Any:
    """Apply torch's prototype of `scan`, which its exporters keep as a loop."""
    from torch._higher_order_ops.scan import scan

    return scan(step, init, xs)


class DispatchMode(TorchDispatchMode):
    """Sees every operation that reaches the dispatcher, without importing the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first operation would import the compiler, to switch it off


# Tensors and operators

EXTENSION_FILE: str = torch._C.__file__
"""The shared library through which Python reaches torch."""


def version(tensor: Tensor) -> int:
    """Return a number that rises with each write to the tensor. An inference tensor has none."""
    return tensor._version


def write_mark(tensor: Tensor) -> int | Tensor:
    """Return what `is_written` needs: the version, or a copy of a tensor that has none.

    No mode of torch sees this happen.
    """
    with torch._C.DisableTorchFunction():
        if not tensor.is_inference():
            return tensor._version
    return unrecorded_copy(tensor)


def unrecorded_copy(tensor: Tensor) -> Tensor:
    """Return a copy of a tensor, of which no mode of torch learns. It serves as a `write_mark`."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        return tensor.detach().clone()


def is_written(tensor: Tensor, mark: int | Tensor) -> bool:
    """Whether a tensor has been written to since its `write_mark` was taken."""
    if isinstance(mark, int):
        return bool(write_mark(tensor) != mark)
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        return not torch.equal(tensor.nan_to_num(), mark.nan_to_num())


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, if it is a view."""
    return tensor._base


def no_longer_a_view(tensor: Tensor) -> Tensor:
    """Return a dense tensor that autograd does not take for a view. It may share the memory."""
    if tensor._base is None or not tensor.is_contiguous():
        return tensor.contiguous()
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def has_storage(tensor: Tensor) -> bool:
    """Whether it has memory of its own, which a batched gradient has not."""
    return torch._C._has_storage(tensor)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def is_python_node(node: Any) -> bool:
    """Whether a node of autograd's graph is that of a `torch.autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def node_outputs(node: Any) -> int:
    """Return how many results the forward pass of a node has given."""
    return len(node._input_metadata)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Have the device check a condition in its own time, while the host goes on."""
    torch._assert_async(condition, message)


def for_each(name: str, tensors: Sequence[Tensor], *others: Sequence[Tensor]) -> None:
    """Call a method that works in place, such as `add_`, on many tensors in one launch."""
    if tensors:
        getattr(torch, f"_foreach_{name}")(list(tensors), *map(list, others))


def argument_names(operator: Any) -> list[str]:
    """Return the names of all that an operator takes, in the order of its schema."""
    return [argument.name for argument in operator._schema.arguments]


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument that an operator writes to."""
    schema = getattr(operator, "_schema", None)
    arguments = schema.arguments if schema and schema.is_mutable else ()
    return [(k, argument.name) for k, argument in enumerate(arguments) if argument.is_write]


def is_composite(operator: Any) -> bool:
    """Whether torch defines the operator by others, so that its `decompose` works."""
    name, key = operator.name(), "CompositeImplicitAutograd"
    known = torch._C._dispatch_has_kernel(name)
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def flatten_rnn_weights(
    tensors: list[Tensor], mode: str, layers: int, bidirectional: bool
) -> Tensor:
    """Have cuDNN lay out a stack's tensors, with both biases of each layer, in one buffer."""
    each, number = len(tensors) // layers // (1 + bidirectional), _CUDNN_MODES.index(mode)
    projection, hidden = tensors[4].shape if each == 5 else (0, tensors[1].shape[1])
    return torch._cudnn_rnn_flatten_weight(
        tensors, each, tensors[0].shape[1], number, hidden, projection, layers, False, bidirectional
    )


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return one native test of whether other tensors are like these.

    It compares classes, dtypes, devices, shapes, strides and dispatch keys, which show autocast and
    inference mode but not every dispatch mode. Given another number of arguments, it raises
    `TypeError`.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


# Modules

_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")

HOOK_TABLES = tuple(f"_{hooks}" for hooks in _HOOKS)
"""The attributes in which a module keeps the hooks that a call runs."""

HOOK_OPTIONS = (
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks_with_kwargs",
    "_is_full_backward_hook",
)
"""The attributes that say how it calls them."""

MEMBER_TABLES = "_parameters", "_buffers", "_modules"
"""The attributes in which a module keeps its members."""


def global_hooks() -> list[Any]:
    """Return the hooks that are set for all modules."""
    return [hook for table in _HOOKS for hook in getattr(_module, f"_global_{table}").values()]


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it runs a hook, of its own or one that is set for all modules."""
    return any(getattr(module, table) for table in HOOK_TABLES) or bool(global_hooks())


def hook_tables(modules: Sequence[nn.Module]) -> list[dict[int, Any]]:
    """Return the tables that are all empty for as long as calling these modules runs no hook."""
    shared = [getattr(_module, f"_global_{table}") for table in _HOOKS]
    return shared + [getattr(module, table) for module in modules for table in HOOK_TABLES]


def override_test(modules: Sequence[nn.Module]) -> Callable[[], bool]:
    """Return a quick test of whether any of these has a hook or a `forward` set on itself.

    It looks the tables up anew, since programs remove hooks by putting empty ones in their place.
    """
    places = [(vars(_module), f"_global_{table}") for table in _HOOKS]
    places += [(vars(module), name) for module in modules for name in (*HOOK_TABLES, "forward")]
    owners, names = zip(*places, strict=True)
    return lambda: any(map(dict.get, owners, names))


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the module's own table of parameters, with tied ones and None kept."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the module's own table of buffers, with tied ones and None kept."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """Return the module's own table of submodules, with tied ones and None kept."""
    return module._modules


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` has wrapped, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def convolve(layer: nn.Conv2d, input: Tensor, weight: Tensor) -> Tensor:
    """Apply the layer with another weight in the place of its own."""
    return layer._conv_forward(input, weight, layer.bias)


def convolves_as_torch(layer: nn.Module) -> bool:
    """Whether it is a `Conv2d` whose class has left torch's convolution as it is."""
    return getattr(type(layer), "_conv_forward", None) is nn.Conv2d._conv_forward


def padding_sides(layer: nn.Conv2d) -> Sequence[int]:
    """Return the padding on the left, right, top and bottom, also where it was given by name."""
    return layer._reversed_padding_repeated_twice


class FlatParameters(nn.Module):
    """Calls its `flatten_parameters` whenever torch has given the parameters other memory."""

    def flatten_parameters(self) -> None:
        raise NotImplementedError

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self.flatten_parameters()
        return self

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)
        if local_metadata.get("assign_to_params_buffers"):  # `assign=True`
            self.flatten_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.flatten_parameters()


def weight_names(layer: Any) -> list[list[str]]:
    """Return the names of a recurrent module's weights, for each layer and direction."""
    return layer._all_weights


def name_weights(module: Any, names: list[list[str]]) -> None:
    """Give a module the names of its weights, and all else that `nn.RNNBase` keeps about them."""
    module._all_weights = names
    if isinstance(module, nn.RNNBase):
        module._flat_weights_names = [name for own in names for name in own]
        weights = [
            module._parameters.get(n, vars(module).get(n)) for n in module._flat_weights_names
        ]
        module._flat_weights = weights
        module._flat_weight_refs = [None if w is None else weakref.ref(w) for w in weights]


def current_weights(module: Any) -> list[Tensor]:
    """Return a recurrent module's weights, in the order of `weight_names`, as torch's reads them.

    A layer keeps them in a list, in which a program may put others. That list holds until one of
    the attributes that it was made from is another tensor.
    """
    if not isinstance(module, nn.RNNBase):
        return [getattr(module, name) for name in module._all_weights[0]]
    names = module._flat_weights_names
    named: list[Any] = [getattr(module, name, None) for name in names]
    listed: list[Any] = module._flat_weights
    refs = module._flat_weight_refs
    if all(w is None or (r is not None and r() is w) for w, r in zip(named, refs, strict=False)):
        found = [*listed]
    elif torch.compiler.is_exporting():  # which has put other tensors into all the attributes
        found = [
            own if w is None or (r and r() is not own and not isinstance(own, nn.Parameter)) else w
            for w, own, r in zip(named, listed, refs, strict=True)
        ]
    else:
        found = [own if w is None else w for w, own in zip(named, listed, strict=True)]
        # No tracer's tensor is to stay in the list, nor one that a parametrization has computed.
        eager = not (torch.compiler.is_compiling() or transforms_active() or in_dispatch_mode())
        if eager and all(name in module._parameters or name in vars(module) for name in names):
            module._flat_weights = [*found]
            module._flat_weight_refs = [None if w is None else weakref.ref(w) for w in found]
    for name, weight in zip(names, found, strict=True):
        if weight is None:
            raise AttributeError(f"this {type(module).__name__} has no {name}")
    return found


def parameter_picker(module: Any) -> Callable[[Any], Sequence[Tensor]]:
    """Return a quick `current_weights` for such modules. It gives only parameters, or nothing."""
    names = [name for own in module._all_weights for name in own]
    pick, is_layer = itemgetter(*names), isinstance(module, nn.RNNBase)

    def parameters(module: Any) -> Sequence[Tensor]:
        own = module.__dict__
        try:
            found = pick(own["_parameters"])
            # Lists compare by identity first. Other tensors have no single truth value.
            is_listed = not is_layer or [*found] == own["_flat_weights"]
        except (KeyError, RuntimeError):
            return ()
        return found if is_listed and own.keys().isdisjoint(names) else ()

    return parameters


CALLED_BY_RNN_FORWARD = "permute_hidden", "_update_flat_weights", "_init_flat_weights"
"""The methods by which a subclass can change what the `forward` of torch's layers computes."""


def is_expanded(weight: Tensor | None) -> bool:
    """Whether it collects per-sample gradients. Importing that class would load the compiler."""
    return type(weight).__name__ == "ExpandedWeight"


def unexpanded(weight: Any) -> Tensor:
    """Return the parameter that a weight stands for if it `is_expanded`, or else the weight."""
    return weight.orig_weight if is_expanded(weight) else weight


class RecurrentBase(nn.RNNBase):
    """Offers the list of weights that `nn.RNNBase` keeps for torch's own functions."""

    def listed_weights(self) -> list[Tensor]:
        if not torch.jit.is_scripting():
            self._update_flat_weights()
        return self._flat_weights  # type: ignore[return-value]

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        # What a parametrization has computed could not be copied. torch computes it anew at need.
        for k, weight in enumerate(self._flat_weights):
            if weight is not None and not weight.is_leaf:
                self._flat_weights[k] = stale = weight.detach()
                self._flat_weight_refs[k] = weakref.ref(stale)
        return self


class ExportedToScript:
    """Does what `torch.jit.export` does for a method, but not while a module is being traced.

    The tracer would script a module that exports a method, and with it that module's hooks.
    """

    def __init__(self, method: Any) -> None:
        own = FunctionType(method.__code__, method.__globals__, None, method.__defaults__)
        self._plain, self._exported = method, torch.jit.export(update_wrapper(own, method))

    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        tracing = torch.jit._trace._trace_module_map is not None
        return (self._plain if tracing else self._exported).__get__(module, owner)


class QConfigOf:
    """A class's `qconfig`, which is the one that quantisation has been given for another class.

    torch looks a module's configuration up by its exact type, and then asks it for one of its own.
    It passes no argument, so this reads the table in the function that asks.
    """

    def __init__(self, kind: type[nn.Module]) -> None:
        self._kind = kind

    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        if (asking := sys._getframe(1)).f_code.co_name == "_propagate_qconfig_helper":
            table, name = asking.f_locals["qconfig_dict"], asking.f_locals["prefix"]
            if self._kind in table and owner not in table and name not in table:
                return table[self._kind]
        raise AttributeError("qconfig")


def fusers() -> dict[Any, Any]:
    """Return the table in which `fuse_modules` looks up the exact types of a group of modules."""
    return torch.ao.quantization.fuser_method_mappings._DEFAULT_OP_LIST_TO_FUSER_METHOD


# Lightning


def attached_trainer(module: Any) -> Any:
    """Return a LightningModule's trainer or None, where its `trainer` would raise."""
    return module._trainer


def training_fetcher(trainer: Any) -> Any:
    """Return what draws the training batches, with its `length` and its count of `fetched`."""
    return trainer.fit_loop._data_fetcher


def recount_batches(trainer: Any, loader: Any, length: int) -> bool:
    """Tell the running loop of `fit` its only loader's new length. Returns whether there is one."""
    fit = trainer.fit_loop
    loop = fit if trainer.training else fit.epoch_loop.val_loop
    combined, fetcher = loop._combined_loader, loop._data_fetcher
    if trainer.sanity_checking or fetcher is None or combined.flattened != [loader]:
        return False
    limit = trainer.limit_train_batches if trainer.training else trainer.limit_val_batches
    count = min(length, limit) if isinstance(limit, int) else max(1, int(length * limit))
    combined.limits[0] = fetcher.length = count
    if trainer.training:
        fit.max_batches = count
        if isinstance(share := trainer.val_check_interval, float) and trainer.val_check_batch:
            trainer.val_check_batch = max(1, int(count * share))
    return True


def trainer_setting_up(loader: object) -> Any:
    """Return the trainer whose `fit` is at this moment setting up that training loader, or None.

    Lightning tells a loader nothing of its trainer, so this looks among the callers.
    """
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None:
        if frame.f_code.co_qualname == "_FitLoop.setup_data":
            loop = frame.f_locals["self"]
            loaders = getattr(loop._combined_loader, "flattened", ())
            return loop.trainer if any(each is loader for each in loaders) else None
    return None


def take_loader_states(trainer: Any) -> list[dict[str, Any]]:
    """Return a checkpoint's states of the training loaders, unless Lightning has applied them."""
    loop = trainer.fit_loop
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    return states


def validates_next(trainer: Any) -> bool:
    """Whether a validation follows the training batch that is ending."""
    return trainer.fit_loop.epoch_loop._should_check_val_fx(training_fetcher(trainer))


def set_logger_step(trainer: Any, step: int) -> None:
    """Set the step under which loggers file the next metrics."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def skip_sigterm_broadcast(trainer: Any) -> None:
    """Stop Lightning from asking rank 0 before every batch, with a wait, whether SIGTERM came."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


class BeforeTransfer:
    """Gives a LightningModule a look at each batch just before it is moved to the device.

    Lightning warns of a module that overrides the public hooks whenever it has a DataModule too.
    """

    def before_transfer(self, batch: Any, device: torch.device) -> Any:
        return batch

    def _call_batch_hook(self, hook_name: str, batch: Any, *args: Any) -> Any:
        if hook_name == "transfer_batch_to_device":
            batch = self.before_transfer(batch, args[0])
        return super()._call_batch_hook(hook_name, batch, *args)  # type: ignore[misc]
