"""Writes a graph in the chosen version of ONNX's operator set, or says which operator cannot be.

torch's exporter writes opset 18 and later. For an older one it tries ONNX's converter, and keeps
opset 18 where that fails, as it does for a `Split` or for binary weights. So the operators that
have changed since opset 13 are rewritten here.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from torchnerv.errors import UserError
from torchnerv.serialization.onnx_simplify import Rewrite, constant, length_of, tidy

Lowering = Callable[[Any, Rewrite], bool]
"""Rewrites a node in older operators, and returns whether it could."""


def _like(value: Any, number: float) -> np.ndarray:
    return np.array(number, value.dtype.numpy())


def _reduction(node: Any, op: Rewrite) -> bool:
    """The axes were an attribute."""
    axes = np.array([]) if len(node.inputs) < 2 or not node.inputs[1] else constant(node.inputs[1])
    if axes is None or (not axes.size and node.attributes.get_int("noop_with_empty_axes")):
        return False
    chosen = {"axes": axes.ravel().tolist()} if axes.size else {}
    keepdims = node.attributes.get_int("keepdims", 1)
    op.finish(op(node.op_type, node.inputs[0], keepdims=keepdims, **chosen))
    return True


def _split(node: Any, op: Rewrite) -> bool:
    """Parts of unequal sizes had to be listed."""
    if node.attributes.pop("num_outputs", None) is None:
        return True
    whole, axis, count = node.inputs[0], node.attributes.get_int("axis", 0), len(node.outputs)
    if (size := length_of(whole, axis)) is not None and size % count == 0:
        return True
    total = op("Gather", op("Shape", whole), [axis])
    each = op("Div", op("Add", total, count - 1), count)
    last = op("Sub", total, op("Mul", each, count - 1))
    node.resize_inputs(2)
    node.replace_input_with(1, op("Concat", *[each] * (count - 1), last, axis=0))
    return True


def _shape(node: Any, op: Rewrite) -> bool:
    """It gave all axes."""
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", 2**31)
    whole = op("Shape", node.inputs[0])
    op.finish(whole if (start, end) == (0, 2**31) else op("Slice", whole, [start], [end]))
    return True


def _reshape(node: Any, op: Rewrite) -> bool:
    """A size of 0 always stood for the input's size, which matters only to an empty tensor."""
    allows_zero, shape = node.attributes.pop("allowzero", None), constant(node.inputs[1])
    return not (allows_zero and allows_zero.value and shape is not None and 0 in shape)


def _bitwise_and(node: Any, op: Rewrite) -> bool:
    """A constant mask of adjacent bits, as in unpacking weights, is a difference of remainders."""
    x, mask = node.inputs if constant(node.inputs[1]) is not None else reversed(node.inputs)
    if (bits := constant(mask)) is None:
        return False
    wide = np.int32 if bits.itemsize < 4 else np.int64
    low = (bits := bits.astype(wide)) & -bits
    if ((high := bits + low) & (high - 1)).any() or (bits <= 0).any() or (high <= 0).any():
        return False
    x = op("Cast", x, to=ir.DataType.from_numpy(np.dtype(wide)))
    op.finish(op("Cast", op("Sub", op("Mod", x, high), op("Mod", x, low)), to=mask.dtype))
    return True


def _layer_norm(node: Any, op: Rewrite) -> bool:
    (x, scale, *bias), axis = node.inputs, node.attributes.get_int("axis", -1)
    if len(node.outputs) > 1 or x.shape is None:
        return False
    axes = [*range(axis % len(x.shape), len(x.shape))]
    centred = op("Sub", x, op("ReduceMean", x, axes=axes))
    variance = op("ReduceMean", op("Mul", centred, centred), axes=axes)
    epsilon = _like(x, node.attributes.get_float("epsilon", 1e-5))
    y = op("Mul", op("Div", centred, op("Sqrt", op("Add", variance, epsilon))), scale)
    op.finish(op("Add", y, *bias) if any(bias) else y)
    return True


def _hard_swish(node: Any, op: Rewrite) -> bool:
    op.finish(op("Mul", x := node.inputs[0], op("HardSigmoid", x, alpha=1 / 6, beta=0.5)))
    return True


def _mish(node: Any, op: Rewrite) -> bool:
    op.finish(op("Mul", x := node.inputs[0], op("Tanh", op("Softplus", x))))
    return True


def _triangle(node: Any, op: Rewrite) -> bool:
    x, *diagonal = (value for value in node.inputs if value is not None)
    rows, columns = (op("Range", 0, op("Gather", op("Shape", x), axis), 1) for axis in (-2, -1))
    compare = "GreaterOrEqual" if node.attributes.get_int("upper", 1) else "LessOrEqual"
    kept = op(compare, op("Sub", columns, op("Unsqueeze", rows, [1])), *(diagonal or [0]))
    op.finish(
        op("And", kept, x) if x.dtype == ir.DataType.BOOL else op("Where", kept, x, _like(x, 0))
    )
    return True


def _pad(node: Any, op: Rewrite) -> bool:
    """It could not wrap around."""
    if node.attributes.get_string("mode") != "wrap":
        return not any(node.inputs[3:])
    if (pads := constant(node.inputs[1])) is None or any(node.inputs[3:]) or (pads < 0).any():
        return False
    x = node.inputs[0]
    for axis, (before, after) in enumerate(pads.reshape(2, -1).T.tolist()):
        tail = [op("Slice", x, [-before], [2**62], [axis])] if before else []
        head = [op("Slice", x, [0], [after], [axis])] if after else []
        x = op("Concat", *tail, x, *head, axis=axis) if before or after else x
    op.finish(op("Identity", x) if x is node.inputs[0] else x)
    return True


def _scatter(node: Any, op: Rewrite) -> bool:
    return node.attributes.get_string("reduction") not in ("max", "min")


_REDUCTIONS = "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"

_LOWERINGS: dict[str, tuple[int, Lowering]] = {
    **{f"Reduce{name}": (18, _reduction) for name in _REDUCTIONS},
    "BitwiseAnd": (18, _bitwise_and),
    "HardSwish": (14, _hard_swish),
    "LayerNormalization": (17, _layer_norm),
    "Mish": (18, _mish),
    "Pad": (19, _pad),
    "Reshape": (14, _reshape),
    "RoiAlign": (16, lambda node, op: False),  # its default coordinates have changed
    "ScatterElements": (18, _scatter),
    "ScatterND": (18, _scatter),
    "Shape": (15, _shape),
    "Split": (18, _split),
    "Trilu": (14, _triangle),
}
"""For each operator, the first opset that has its traced form, and the way to do without that."""


def _fits(node: ir.Node, opset: int, traced: int) -> bool:
    """Whether the opset has the operator, and all of its attributes that are not at defaults."""
    if not onnx.defs.has(node.op_type, opset):
        return False
    old, new = (onnx.defs.get_schema(node.op_type, v).attributes for v in (opset, traced))
    return all(
        name in new
        and ir.serde.serialize_attribute(node.attributes[name]) == new[name].default_value
        for name in node.attributes.keys() - old.keys()
    )


def _lower(node: ir.Node, opset: int, traced: int) -> None:
    since, lowering = _LOWERINGS.get(node.op_type, (0, None))
    name = node.op_type
    if lowering is None or opset >= since or lowering(node, Rewrite(node)):
        if node.graph is None:  # other nodes have taken its place
            return
        if _fits(node, opset, traced):
            for added in node.attributes.keys() - onnx.defs.get_schema(name, opset).attributes:
                del node.attributes[added]
            return
        since = next((v for v in range(opset, traced) if _fits(node, v, traced)), traced)
    raise UserError(
        f"the model cannot be written in opset {opset}: its operator {name} needs opset {since}"
    )


def in_opset(model: ir.Model, opset: int) -> onnx.ModelProto:
    """Return the model in that opset, and in the oldest format of file that can hold it.

    Args:
        model: A simplified graph, which is changed in place.
        opset: The one that it was traced in, or an older one.

    Raises:
        UserError: The opset has no way to write the graph.
    """
    if (traced := model.opset_imports.get("", opset)) < opset:
        raise UserError(f"torch cannot write the model in opset {opset}: choose opset {traced}")
    for node in [*model.graph.all_nodes()]:
        if node.domain == "":
            _lower(node, opset, traced)
    model.opset_imports[""] = opset
    tidy(model)
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    proto = ir.to_proto(model)
    try:
        # The full check also finds a dtype that an older operator does not take.
        onnx.checker.check_model(proto, full_check=opset < traced)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"the model cannot be written in opset {opset}: {cause}") from error
    return proto
