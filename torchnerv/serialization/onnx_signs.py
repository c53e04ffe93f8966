"""Lets the check of a graph allow for signs that rounding has flipped, and for nothing else.

A value within rounding of 0 may be positive in the graph and negative in the model. After binary
activations, one such sign can change every output, so no tolerance on the outputs tells it from a
fault. The graph is therefore made to show each value that it compares with 0. The model is run
again, and takes the graph's value wherever the two are all but 0 and differ in sign. From there on
it must agree with the graph as closely as any model must.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchnerv.serialization.onnx_simplify import constant

_COMPARISONS = torch.gt, Tensor.gt, Tensor.__gt__
_ROUNDING = 1e-4  # of a tensor's largest value
_RARE, _FEW = 1e-3, 8  # the share of the signs that may flip, and the number that always may
_NEAREST = 8  # of a loop's steps, which may all be alike


def _before_padding(value: Any) -> Any:
    """Return what a value was padded from, or None. Before opset 19, wrapping is a `Concat`."""
    if (node := value.producer()) is None or node.op_type not in ("Pad", "Concat"):
        return None
    if node.op_type == "Pad":
        return node.inputs[0]
    ends = [x.producer() for x in node.inputs if x.producer() and x.producer().op_type == "Slice"]
    return next((end.inputs[0] for end in ends if end.inputs[0] in node.inputs), None)


def _compared(node: Any) -> Iterator[ir.Value]:
    """Yield what a node compares with 0. A trained layer does so before it pads its input."""
    if node.op_type == "Greater" and (bound := constant(node.inputs[1])) is not None:
        value = node.inputs[0] if bound.dtype == np.float32 and not bound.any() else None
        while value is not None:
            yield value
            value = _before_padding(value)


def _expose(graph: ir.Graph) -> int:
    """Add the compared values to the outputs, with all steps of a loop. Return their number."""
    values, floats = list[ir.Value](), ir.TensorType(ir.DataType.FLOAT)
    for node in graph:
        values += _compared(node)
        if node.op_type in ("Loop", "Scan"):
            count, before = _expose(node.attributes["body"].as_graph()), len(node.outputs)
            node.resize_outputs(before + count)
            values += node.outputs[before:]
            for name in node.attributes.keys() & {"scan_output_axes", "scan_output_directions"}:
                longer = [*node.attributes[name].as_ints(), *[0] * count]
                node.attributes[name] = ir.AttrInt64s(name, longer)
    for value in values:
        graph.append(copy := ir.node("Identity", [value], outputs=[ir.Value(type=floats)]))
        graph.outputs.append(copy.outputs[0])
    return len(values)


def with_compared_values(graph: bytes) -> bytes | None:
    """Return the graph with all that it compares with 0 as further outputs, if there is any."""
    model = ir.from_proto(onnx.load_from_string(graph))
    if not _expose(model.graph):
        return None
    ir.passes.common.NameFixPass()(model)
    return ir.to_proto(model).SerializeToString()


class SignsOfGraph(TorchFunctionMode):
    """Within it, `x > 0` takes the graph's side for the values that are within rounding of 0.

    Args:
        compared: The further outputs of `with_compared_values`, for the same inputs.
    """

    def __init__(self, compared: Sequence[np.ndarray]) -> None:
        super().__init__()
        self._compared = [np.nan_to_num(x, posinf=0, neginf=0).ravel() for x in compared]
        self._by_size: dict[int, tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]] = {}
        self.flips = self.signs = 0

    @property
    def flips_are_rare(self) -> bool:
        """Whether so few signs have flipped that rounding is the likely cause."""
        return self.flips <= max(_FEW, _RARE * self.signs)

    def _counterpart(self, ours: np.ndarray, allowed: float) -> np.ndarray | None:
        """Return the same tensor in the graph, which is found by its values.

        Only those are compared in full that have nearly the same weighted mean.
        """
        if (size := ours.size) not in self._by_size:
            weights = np.cos(np.arange(size)) / size
            fitting = [x.reshape(-1, size) for x in self._compared if x.size % size == 0]
            self._by_size[size] = weights, [(own, own @ weights) for own in fitting]
        weights, candidates = self._by_size[size]
        best, mean = None, ours @ weights
        for steps, means in candidates:
            gaps = np.abs(means - mean)
            near = np.flatnonzero(gaps <= allowed)
            for step in steps[near[gaps[near].argsort()[:_NEAREST]]]:
                if (distance := np.abs(step - ours).max()) <= allowed:
                    best, allowed = step, distance
        return best

    def _followed(self, x: Tensor) -> Tensor:
        ours = np.nan_to_num(x.numpy(force=True), posinf=0, neginf=0).ravel()
        theirs = self._counterpart(ours, _ROUNDING * np.abs(ours).max(initial=0.01))
        if theirs is None:
            return x
        flipped = (ours > 0) != (theirs > 0)
        # An example that repeats itself also repeats a flip, which counts once. But a tie that the
        # graph has lost always counts, since all ties are alike.
        inexact = ours[flipped & (ours != 0)]
        self.flips += int(flipped.sum()) - inexact.size + np.unique(inexact).size
        self.signs += ours.size
        where, values = (torch.from_numpy(own).view(x.shape) for own in (flipped, theirs))
        return torch.where(where, values, x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x, bound = args if func in _COMPARISONS and len(args) == 2 else (None, None)
        is_sign = isinstance(x, Tensor) and isinstance(bound, int | float) and bound == 0
        if is_sign and args[0].dtype == torch.float32 and args[0].numel():
            args = self._followed(args[0]), 0
        return func(*args, **(kwargs or {}))
