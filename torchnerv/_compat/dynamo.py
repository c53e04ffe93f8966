"""What a loop needs of Dynamo and of the exporters. Nothing here imports them before they run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from torchnerv._compat.modes import constant_when_compiled, unknown_numbers_allowed

ON_SIZES = torch.ops.aten.sym_size.int, torch.ops.aten._assert_scalar.default
"""The operators by which Dynamo checks the sizes that depend on the data, as a graph runs."""


def _graph() -> Any:
    """Return the state of the graph that Dynamo is tracing, or None."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    with suppress(AttributeError):
        return InstructionTranslator.current_tx().output
    return None


def traced_apart(replacement: Callable[..., Any], function: Callable[..., Any], *args: Any) -> Any:
    """Have Dynamo trace a function into a graph of its own, and run `replacement(graph)` for it.

    If the function cannot be traced, `replacement` gets the function itself.
    """
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper

    return dynamo_bypassing_wrapper(replacement, function, *args)


@constant_when_compiled
def python_draws() -> int:
    """Return how many calls of Python's `random` Dynamo has met so far in the graph it traces."""
    return len(graph.random_calls) if (graph := _graph()) else 0


@constant_when_compiled
def takes_unknown_sizes() -> bool:
    """Whether the graph that Dynamo traces may have sizes that depend on the data."""
    return bool((graph := _graph()) and graph.shape_env.allow_dynamic_output_shape_ops)


def _open_steps() -> list[Any]:
    """Return a patch of Dynamo's settings for each step that it is in the middle of."""
    if (graph := _graph()) is None:
        return []
    if "torchnerv" not in vars(graph):
        patches = vars(graph)["torchnerv"] = list[Any]()
        graph.add_cleanup_hook(lambda: [own.__exit__(None, None, None) for own in patches[::-1]])
    return vars(graph)["torchnerv"]


@constant_when_compiled
def enter_step() -> bool:
    """Have Dynamo take torch's recurrent layers, until `leave_step` or the end of its trace."""
    if _graph():
        (patch := torch._dynamo.config.patch(allow_rnn=True)).__enter__()
        _open_steps().append(patch)
    return True


@constant_when_compiled
def leave_step() -> bool:
    if patches := _open_steps():
        patches.pop().__exit__(None, None, None)
    return True


@constant_when_compiled
def tracing_step() -> bool:
    """Whether Dynamo is between `enter_step` and `leave_step`."""
    return bool(_open_steps())


def break_graph(cause: str) -> None:
    """Have Dynamo give up the function that it traces, which then runs as it is."""
    torch._dynamo.graph_break(cause)


def is_graph_input(tensor: Tensor) -> bool:
    """Whether a tensor that is being traced comes from the caller of the compiled function."""
    from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
    from torch.fx.experimental import proxy_tensor

    mode, tracer = proxy_tensor.get_proxy_mode(), proxy_tensor._CURRENT_MAKE_FX_TRACER
    if mode is None or tracer is None or tracer.parent_tracer is not None:
        return False
    slot: Any = proxy_tensor.get_proxy_slot(mb_unwrap_functional_tensor(tensor), mode.tracer, None)
    return slot is not None and slot.proxy.node.op == "placeholder"


def shares_memory(tensor: Tensor) -> bool:
    """Whether any other tensor has this one's storage, as a view or a saved one has."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2  # one is Python's


@contextmanager
def untraced() -> Iterator[None]:
    """Keep the operations on fake tensors out of the graph that is being exported."""
    from torch.fx.experimental import proxy_tensor

    with (
        proxy_tensor._temp_remove_pre_dispatch_torch_function_mode(),
        proxy_tensor.disable_proxy_modes_tracing(),
        unknown_numbers_allowed([]),
    ):
        yield


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function whose side effects Dynamo is to allow within the body of a loop."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
        function, *args
    )


def detach_loops() -> None:
    """Detach the operands of the loops in the graph that is being exported.

    ONNX's exporter would derive their backward passes, which fails on sizes that are not known.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if (mode := get_proxy_mode()) is None:
        return
    graph, detach = mode.tracer.graph, torch.ops.aten.detach.default
    for loop in graph.find_nodes(op="call_function", target=torch.ops.higher_order.scan):
        for node in loop.all_input_nodes:
            if isinstance(value := node.meta.get("val"), Tensor) and node.target is not detach:
                with graph.inserting_before(loop):
                    detached = graph.call_function(detach, (node,))
                detached.meta = loop.meta | {"val": value}
                loop.replace_input_with(node, detached)


def promise(condition: Any) -> None:
    """Tell the tracer a fact about a number that depends on the data."""
    torch._check(condition)


def gradients_of(
    edges: Sequence[GradientEdge], cotangents: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """Do what `torch.autograd.grad` does with `retain_graph`, without its checks in Python."""
    return torch.autograd.graph._engine_run_backward(
        tuple(edges), tuple(cotangents), True, False, tuple(inputs), True, accumulate_grad=False
    )


def loop_operator(step: Callable[..., Any], init: Any, xs: Any) -> Any:
    """Apply torch's prototype of `scan`, which its exporters keep as a loop."""
    from torch._higher_order_ops.scan import scan

    return scan(step, init, xs)


def while_operator(
    goes_on: Callable[..., Any], step: Callable[..., Any], init: Sequence[Tensor], stacks: bool
) -> Any:
    """Apply torch's `while_loop`. If it `stacks`, it returns the carries after every step."""
    from torch._higher_order_ops.while_loop import while_loop_op, while_loop_stack_output_op

    operator: Any = while_loop_stack_output_op if stacks else while_loop_op
    return operator(goes_on, step, tuple(init), ())


def traced_by_dynamo(function: Callable[[], Any]) -> Any:
    """Call a function that applies such operators, whose bodies only Dynamo can take apart."""
    from torch._higher_order_ops.utils import _maybe_compile_and_run_fn

    if torch.compiler.is_dynamo_compiling():
        return function()
    # Dynamo would try the guards of an earlier export, and so fix a size that was fixed there.
    torch._dynamo.reset_code(function.__code__)
    modes = torch.overrides._get_current_function_mode_stack()
    try:
        return _maybe_compile_and_run_fn(function)
    finally:  # Dynamo loses one of them if it fails within a mode that the function has entered
        torch._dynamo.utils.set_torch_function_mode_stack(modes)
