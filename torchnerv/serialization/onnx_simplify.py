"""Takes out of a traced ONNX graph the work that would be the same at every call.

onnxscript's whole optimiser is not used. It would store binary weights as floats, leave large
weights unfolded, and drop the addition of a number as small as a norm's epsilon.
"""

import math
import sys
from collections.abc import Collection, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants
from onnxscript.rewriter import RewritePass
from onnxscript.rewriter.rules.common import collapse_slice_rule

_FILLS = "ConstantOfShape", "Expand", "Tile"
_DRAWS = "Bernoulli", "Dropout"  # which onnxscript does not know to be random
_LARGEST_STORED_FILL = 2**16  # numbers


def constant(value: ir.Value | None) -> Any:
    """Return the value as a NumPy array if it is a constant, and otherwise None."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def length_of(value: ir.Value | None, axis: int) -> int | None:
    """Return the size of an axis, if it is known and fixed."""
    size = None if value is None or not value.shape else value.shape[axis]
    return size if isinstance(size, int) else None


class Rewrite:
    """Puts new nodes in the place of one node.

    Calling it with an operator's name, inputs and attributes adds a node, and returns its output.
    An input that is no value of the graph becomes a constant.
    """

    def __init__(self, node: ir.Node) -> None:
        assert node.graph is not None
        self._node, self._graph = node, node.graph

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [
            x if isinstance(x, ir.Value) else self("Constant", value=ir.tensor(np.asarray(x)))
            for x in inputs
        ]
        self._graph.insert_before(self._node, new := ir.node(operator, values, attributes))
        return new.outputs[0]

    def finish(self, *outputs: ir.Value) -> None:
        """Remove the node, whose users get these new outputs."""
        for old, new in zip(self._node.outputs, outputs, strict=True):
            new.name, new.type, new.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._graph.remove(self._node, safe=True)


def _worth_storing(bits: Collection[str], node: ir.Node) -> bool:
    """Whether the file should have the result of a node whose inputs are all constants."""
    if node.op_type in _DRAWS or any(x is not None and x.name in bits for x in node.inputs):
        return False
    (output, *_), shape = node.outputs, node.outputs[0].shape
    if node.op_type not in _FILLS or shape is None or not shape.is_static():
        return True
    # A large block of repeats is left to the runtime, unless it is part of the work on weights.
    others = [x for user in output.consumers() for x in user.inputs if x not in (None, output)]
    is_folded_further = bool(others) and all(constant(x) is not None for x in others)
    return is_folded_further or math.prod(shape.numpy()) <= _LARGEST_STORED_FILL


def _bounds(values: Sequence[ir.Value | None], axis: int) -> list[tuple[int, int]]:
    """Return where each value starts and ends when they are joined, or nothing if that varies."""
    sizes: list[Any] = [length_of(value, axis) for value in values]
    return [] if None in sizes else [*pairwise(accumulate(sizes, initial=0))]


def _ranges(node: ir.Node) -> tuple[int, list[tuple[int, int]]]:
    """Return the axis along which a node cuts its input, and the range of each output if known."""
    if node.op_type == "Split":
        axis = node.attributes.get_int("axis", 0)
        return axis, _bounds(node.outputs, axis)
    if node.op_type == "Slice" and len(node.inputs) > 3:
        arguments = [constant(value) for value in node.inputs[1:]]
        if all(x is not None and x.size == 1 for x in arguments):
            start, end, axis, *step = (x.item() for x in arguments)
            if (size := length_of(node.inputs[0], axis)) is not None and step in ([], [1]):
                return axis, [slice(start, end).indices(size)[:2]]
    return 0, []


def _part(op: Rewrite, whole: Any, axis: int, bounds: tuple[int, int]) -> Any:
    """Return a function that gives that range of a value without cutting it, or else None."""
    if (producer := whole.producer()) is None or whole.shape is None:
        return None
    rank = len(whole.shape)
    if producer.op_type in ("Squeeze", "Unsqueeze") and axis % rank == rank - 1:
        inner, *axes = producer.inputs
        # A last axis that is longer than 1 on both sides is the same axis.
        is_kept = length_of(inner, -1) == length_of(whole, -1) != 1
        part = _part(op, inner, -1, bounds) if is_kept and axes else None
        return part and (lambda: op(producer.op_type, part(), *axes))
    if producer.op_type != "Concat" or (producer.attributes["axis"].as_int() - axis) % rank:
        return None
    parts = dict(zip(_bounds(producer.inputs, axis), producer.inputs, strict=False))
    return partial(op, "Identity", parts[bounds]) if bounds in parts else None


def _simplify_cut(node: ir.Node) -> bool:
    """Rewrite a node that cuts apart what was just joined, as an LSTM's h and c are.

    A constant's `Split` becomes slices, since only a node with one output is folded.
    """
    axis, ranges = _ranges(node)
    if not ranges or (whole := node.inputs[0]) is None:
        return False
    op = Rewrite(node)
    if all(parts := [_part(op, whole, axis, bounds) for bounds in ranges]):
        op.finish(*(part() for part in parts))
    elif node.op_type == "Split" and constant(whole) is not None:
        op.finish(*(op("Slice", whole, [start], [end], [axis]) for start, end in ranges))
    else:
        return False
    return True


def _simplify_cast(node: Any) -> bool:
    """Rewrite the `Cast` of a choice between constants, so that signs are floats at once."""
    choice = node.inputs[0].producer() if node.op_type == "Cast" else None
    if choice is None or choice.op_type != "Where" or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    if any(constant(value) is None for value in choice.inputs[1:]):
        return False
    op, (condition, *options) = Rewrite(node), choice.inputs
    op.finish(op("Where", condition, *(constant(x).astype(np.float32) for x in options)))
    return True


def tidy(model: ir.Model) -> None:
    """Make every constant one initializer, and remove what is unused or computed twice."""
    ir.passes.Sequential(
        common.NameFixPass(),
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
        # Each node's notes have the stack that made it, with the paths of the source files.
        common.ClearMetadataAndDocStringPass(),
    )(model)
    for graph in model.graphs():
        computed = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *computed):
            value.metadata_props.clear()


def simplify(model: ir.Model, bits: Collection[str]) -> None:
    """Store the results of all work on constants alone, in place.

    Args:
        model: The traced graph.
        bits: The names of the initializers that hold binary weights, which stay packed.
    """
    common.InlinePass()(model)
    changed = True
    while changed:
        changed = fold_constants(
            model,
            onnx_shape_inference=True,
            output_size_limit=sys.maxsize,
            should_fold=partial(_worth_storing, bits),
        ).modified
        changed |= RewritePass([collapse_slice_rule])(model).modified  # a slice of everything
        for node in [*model.graph.all_nodes()]:
            changed |= _simplify_cut(node) or _simplify_cast(node)
        common.RemoveUnusedNodesPass()(model)
        common.NameFixPass()(model)
    tidy(model)
