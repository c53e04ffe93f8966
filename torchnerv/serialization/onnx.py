"""A model as an ONNX file, with its state as further inputs and outputs."""

import copy
import io
import json
import logging
import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv._compat.modules import uncompiled
from torchnerv.errors import UserError
from torchnerv.nn import PackedLayer, pack_binary, replace_rnns
from torchnerv.nn.binary import stored_bytes
from torchnerv.serialization.flat_model import (
    BATCH,
    REFUSALS,
    TIME,
    Axes,
    FlatModel,
    resized,
    takes_state,
    tensors_of,
)
from torchnerv.utils import extras
from torchnerv.utils.atomic import replacing
from torchnerv.utils.trees import mapped

SUFFIX = ".onnx"
OPSETS, DEFAULT_OPSET = range(13, 24), 20
_MAX_BYTES = 2**31  # of a protocol buffer
_TRACED_BATCH = 3
_OLDEST_TRACED_OPSET = 18  # for which torch has its translations
_SIZE_OF = {TIME: "chunk_size", BATCH: "batch_size"}

Shapes = dict[str, list[int | str]]


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}_{i}" for i in range(count)]


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back the exporter's remarks, such as the whole graph that it prints on a failure."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _require_room(size: int) -> None:
    if size >= _MAX_BYTES:
        raise UserError(f"the model has {size:,} bytes, and one ONNX file holds 2 GiB")


def _fill(state: Tensor, axes: Axes) -> Any:
    """Return the one number of a first state, or else its values for a batch of one."""
    if (values := state.unique()).numel() == 1:
        return float(values)
    return resized([state], dict.fromkeys(axes, 1))[0].tolist()


def _traced(
    model: FlatModel, inputs: list[Tensor], axes: Axes, fixed: Collection[str], opset: int
) -> tuple[Any, dict[str, Any]]:
    """Return torch's graph as an `onnx_ir.Model`, and the metadata on the first state.

    Of the `axes`, those whose names are in `fixed` keep the size that they have in the inputs.
    """
    first, state_axes = model.first_state(inputs, axes), model.state_axes(inputs, axes)
    outputs, after = model.start(inputs)
    state = first or [tensor.detach().clone() for tensor in tensors_of(after)]
    names = _numbered("state", len(state))
    fills = dict(zip(names, map(_fill, state, state_axes), strict=True))
    axes, *state_axes = (
        {axis: name for axis, name in own.items() if name not in fixed}
        for own in (axes, *state_axes)
    )
    # A further input has those of the first one's free axes at which it has the same size.
    input_axes = [
        {a: name for a, name in axes.items() if x.shape[a : a + 1] == inputs[0].shape[a : a + 1]}
        for x in inputs
    ]
    try:
        with _quietly():
            program: Any = torch.onnx.export(
                model,
                ([x.clone() for x in inputs], state),
                dynamic_shapes=(input_axes, state_axes),
                opset_version=max(opset, _OLDEST_TRACED_OPSET),
                optimize=False,  # it would unpack binary weights into the file
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = _first_line(error.__cause__ or error)
        if "inferred a static shape" in str(error):
            cause = f"its code holds for only one size of its {' or '.join(axes.values())} axis"
        raise UserError(f"the model cannot be exported to ONNX: {cause}") from error
    taken, given = _numbered("inputs", len(inputs)), _numbered("outputs", len(outputs))
    _name_values(program.model, [*taken, *names, *given, *(f"next_{name}" for name in names)])
    _name_axes(program.model.graph, axes)
    return program.model, {"initial_state": fills} if first else {}


def _name_values(model: Any, names: list[str]) -> None:
    """Name the inputs and outputs. torch would give one name to a tensor that is two of them."""
    passes = extras.require("onnx_ir.passes.common", "onnx")
    passes.OutputFixPass()(model)
    for value, name in zip([*model.graph.inputs, *model.graph.outputs], names, strict=True):
        value.name = name
    passes.NameFixPass()(model)


def _name_axes(graph: Any, axes: Axes) -> None:
    """Name the free axes throughout the graph, which torch does only for some models."""
    shape = graph.inputs[0].shape
    if fixed := [name for axis, name in axes.items() if type(shape[axis]) is int]:
        raise UserError(f"the model's code holds for only one size of its {fixed[0]} axis")
    names = {str(shape[axis]): name for axis, name in axes.items()}
    for value in (*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)):
        if value.shape is not None:
            value.shape = type(value.shape)([names.get(str(size), size) for size in value.shape])


def _shapes(graph: Any) -> Shapes:
    return {
        value.name: [size if type(size) is int else str(size) for size in value.shape]
        for value in graph.inputs
    }


def _serialized(graph: Any, model: FlatModel, opset: int, metadata: Mapping[str, Any]) -> bytes:
    """Simplify the traced graph in place, and return it as a file's contents in that opset."""
    # These are imported late, since they need the optional libraries.
    from torchnerv.serialization.onnx_opset import in_opset
    from torchnerv.serialization.onnx_simplify import simplify

    modules = model.named_modules(remove_duplicate=False)
    with _quietly():
        simplify(graph, {f"{name}.bits" for name, m in modules if isinstance(m, PackedLayer)})
    _require_room(sum(value.const_value.nbytes for value in graph.graph.initializers.values()))
    graph.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    return in_opset(graph, opset).SerializeToString()


def _in_float32(model: nn.Module, example: Any) -> tuple[nn.Module, tuple[Any, ...]]:
    """Return a packed copy of the model on the CPU, and the arguments to call it with.

    The copy has our recurrent layers in place of torch's, of which the exporter unrolls an `RNN`
    and loses an LSTM's projection.
    """
    try:
        packed = pack_binary(model)
    except ValueError as error:
        raise UserError(f"the model cannot be exported to ONNX: {error}") from error
    tensors = [*packed.parameters(), *packed.buffers()]
    weights = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}

    def converted(x: Tensor) -> Tensor:
        return (x.float() if x.dtype in weights else x).detach().cpu()

    arguments = example if type(example) is tuple else (example,)
    with warnings.catch_warnings(action="ignore"):  # a layer that is left exports as torch has it
        replace_rnns(packed.float().cpu())
    return packed, mapped(converted, Tensor, arguments)


def _require_taken(model: FlatModel, inputs: list[Tensor], name: str = "the model") -> None:
    try:
        model.start(inputs)
    except REFUSALS as error:
        given = f"{inputs[0].dtype} {list(inputs[0].shape)}"
        raise UserError(f"{name} cannot take inputs of {given}: {_first_line(error)}") from error


def _require_outputs(model: nn.Module) -> None:
    if isinstance(cell := uncompiled(model), nn.RNNCellBase):
        name = type(cell).__name__
        raise UserError(
            f"{name} returns only its state, but a recurrent model must return its outputs and "
            "its next state: export a GRU, LSTM or RNN with chunk_size=1, or a module whose "
            "forward(input, state=None) calls the cell and returns both"
        )


def _checked_sizes(chunk_size: int | None, batch_size: int | None) -> dict[str, int]:
    """Return the size of each axis that is to be fixed, by its name."""
    sizes = {name: n for name, n in ((TIME, chunk_size), (BATCH, batch_size)) if n is not None}
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise UserError(f"{_SIZE_OF[name]} must be a whole number from 1 up, got {size!r}")
    return sizes


def _checked_axes(axes: Mapping[int, str], rank: int) -> Axes:
    if not isinstance(axes, Mapping) or not all(
        type(axis) is int and -rank <= axis < rank and isinstance(name, str)
        for axis, name in axes.items()
    ):
        raise UserError(f'axes names some of {rank} axes, like {{0: "batch"}}, got {axes!r}')
    return {axis % rank: name for axis, name in axes.items()}


def export_onnx(
    model: nn.Module,
    example: Any,
    path: str | os.PathLike[str],
    *,
    axes: Mapping[int, str] | None = None,
    chunk_size: int | None = None,
    batch_size: int | None = None,
    opset: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    check: bool = True,
) -> Shapes:
    """Write a model as one ONNX file in float32, with one bit for each binary weight.

    The graph takes `inputs` and returns `outputs`. If the model's `forward` has an argument `state`
    or `hx`, the graph also takes `state` and returns `next_state`. Several tensors are numbered,
    as in `state_0`. Work on weights alone is done once, and stored. The file holds no paths, and
    appears whole or not at all.

    Args:
        model: Any module. A copy of it is exported, in evaluation mode.
        example: A batch of inputs, or a tuple of the model's arguments, without the state.
        path: The file to write. One that exists is replaced.
        axes: The names of the input's axes that may have any size, such as `{0: "batch"}`. By
            default they are the batch axis, and the time axis if the model takes other lengths.
            Where the model's code loops over `"time"`, that axis is fixed, with a warning.
        chunk_size: Fix the time axis to so many steps.
        batch_size: Fix the batch axis to so many rows.
        opset: The version of ONNX's operator set, from 13 to 23. By default 20.
        metadata: Further entries for the file, whose values are stored as JSON.
        check: First compare the graph in ONNX Runtime with the model, also at other sizes.

    Returns:
        The shape of each of the graph's inputs, with a name in place of each free size.

    Raises:
        UserError: The model does not take the example, cannot be exported in that opset, or fails
            the check.

    Example:
        >>> export_onnx(nn.Linear(3, 1), torch.randn(8, 3), "line.onnx")
        {'inputs': ['batch', 3]}
    """
    inputs = tensors_of(example)
    if not inputs or not all(x.numel() for x in inputs):
        raise UserError("example must be a tensor that is not empty, or a tuple of the arguments")
    axes = None if axes is None else _checked_axes(axes, inputs[0].dim())
    sizes = _checked_sizes(chunk_size, batch_size)
    opset = DEFAULT_OPSET if opset is None else opset
    if type(opset) is not int or opset not in OPSETS:
        raise UserError(f"opset must be from {OPSETS[0]} to {OPSETS[-1]}, got {opset!r}")
    _require_outputs(model)
    extras.require("onnxscript", "onnx")
    packed, arguments = _in_float32(model, example)
    _require_room(stored_bytes(packed))
    flat, inputs = FlatModel(packed, arguments, takes_state(packed)), tensors_of(arguments)
    given = FlatModel(copy.deepcopy(model).eval().float().cpu(), arguments, takes_state(model))
    _require_taken(given, inputs)
    _require_taken(flat, inputs, "the model's packed copy")

    axes = flat.free_axes(inputs) if axes is None else axes
    if flat.first_state(inputs, axes) is None:
        raise UserError(
            "with state=None the model does not start from zeros, and a graph needs its first "
            f"state as tensors: give {type(model).__name__} a method initial_state(batch_size)"
        )
    for name in sizes.keys() - axes.values():
        raise UserError(f"{_SIZE_OF[name]} fixes the {name} axis, but the model's input has none")
    shape, time = inputs[0].shape, next((a for a, name in axes.items() if name == TIME), None)
    # The tracer would take a free size of 1 for a constant.
    free = {name: _TRACED_BATCH if name == BATCH else max(2, shape[a]) for a, name in axes.items()}
    inputs = resized(inputs, {axis: (free | sizes)[name] for axis, name in axes.items()})
    if sizes:
        _require_taken(given, inputs)
    try:
        graph, own = _traced(flat, inputs, axes, sizes, opset)
    except UserError:
        if time is None or TIME in sizes:
            raise
        inputs, sizes[TIME] = resized(inputs, {time: shape[time]}), shape[time]
        graph, own = _traced(flat, inputs, axes, sizes, opset)
        warnings.warn(
            f"the model's code fixes the time axis, so the graph takes exactly {shape[time]} "
            "steps. chunk_size sets another number",
            stacklevel=2,
        )

    own |= {_SIZE_OF[name]: size for name, size in sizes.items()}
    contents = _serialized(graph, flat, opset, dict(metadata or {}) | own)
    if check:
        from torchnerv.serialization.onnx_check import check_graph

        check_graph(contents, given, inputs, axes, fixed=sizes)
    (file := Path(path).expanduser()).parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as partial:
        partial.write_bytes(contents)
    return _shapes(graph.graph)
