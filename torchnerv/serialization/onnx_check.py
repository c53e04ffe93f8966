"""Runs an exported graph in ONNX Runtime beside the model, before the file is written."""

from collections.abc import Collection, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnerv.errors import UserError
from torchnerv.serialization.flat_model import REFUSALS, Axes, FlatModel, resized
from torchnerv.serialization.onnx_signs import SignsOfGraph, with_compared_values
from torchnerv.utils import extras
from torchnerv.utils.operators import plain_operations
from torchnerv.utils.trees import tensors_of

_TOLERANCE = 1e-3  # of the largest value. This looks for a wrong graph, not for rounding.
_CURE = "To write it all the same, set check to false"


def _arrays(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    return [tensor.numpy(force=True).copy() for tensor in tensors]


def _difference(found: np.ndarray, expected: np.ndarray) -> str | None:
    if found.shape != expected.shape:
        return f"has the shape {list(found.shape)} in place of {list(expected.shape)}"
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    allowed = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0.01)
    wrong = ~np.isclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
    return f"is off by {np.abs(found[wrong] - expected[wrong]).max():.3g}" if wrong.any() else None


def _in_runtime(function: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:  # its errors have no narrower base class
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"ONNX Runtime cannot run the graph: {cause}. {_CURE}") from error


def _session(graph: bytes) -> Any:
    runtime = extras.require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # what goes wrong is raised as well
    return _in_runtime(runtime.InferenceSession, graph, options, ["CPUExecutionProvider"])


class _Comparison:
    """A graph in ONNX Runtime, and the model whose results it must give."""

    def __init__(self, graph: bytes, model: FlatModel) -> None:
        self._graph, self._model, self._session = graph, model, _session(graph)

    @cached_property
    def _showing_signs(self) -> Any:
        graph = with_compared_values(self._graph)
        return None if graph is None else _session(graph)

    def _fault(self, found: list[np.ndarray], expected: Sequence[Tensor]) -> str | None:
        for output, *pair in zip(
            self._session.get_outputs(), found, _arrays(expected), strict=True
        ):
            if difference := _difference(*pair):
                return f"{output.name} {difference}"
        return None

    def _call(
        self, inputs: list[Tensor], state: list[Tensor], theirs: list[np.ndarray]
    ) -> tuple[list[Tensor], list[np.ndarray]]:
        """Call both, each with its own state. Return their results if they agree."""

        def from_model() -> list[Tensor]:  # which may write to its arguments
            return [*self._model([x.clone() for x in inputs], [x.clone() for x in state])]

        names = [given.name for given in self._session.get_inputs()]
        feed = dict(zip(names, [*_arrays(inputs), *theirs], strict=True))
        found, expected = _in_runtime(self._session.run, None, feed), from_model()
        if (fault := self._fault(found, expected)) and self._showing_signs:
            compared = _in_runtime(self._showing_signs.run, None, feed)[len(found) :]
            with plain_operations(), SignsOfGraph(compared) as followed:
                expected = from_model()
            fault = self._fault(found, expected)
            if not followed.flips_are_rare:
                fault = f"{followed.flips:,} of {followed.signs:,} signs are flipped"
        if fault:
            raise UserError(
                f"the graph is not the model: for inputs of {list(inputs[0].shape)}, "
                f"{fault} in ONNX Runtime. {_CURE}"
            )
        return expected, found

    @torch.no_grad()
    def run(self, inputs: list[Tensor], state: list[Tensor]) -> None:
        """Make one call, and with a state a second one that goes on from the first."""
        expected, found = self._call(inputs, state, _arrays(state))
        if state:
            self._call(inputs, expected[-len(state) :], found[-len(state) :])


def _with_zeros(x: Tensor) -> Tensor:
    """Set every third float to 0, at which a sign is most easily wrong."""
    thirds = torch.arange(x.numel()).view(x.shape) % 3 == 0
    return x.masked_fill(thirds, 0) if x.is_floating_point() else x


def check_graph(
    graph: bytes, model: FlatModel, inputs: list[Tensor], axes: Axes, fixed: Collection[str] = ()
) -> None:
    """Raise a `UserError` unless the graph gives the model's results, also at other sizes.

    Args:
        graph: The contents of the ONNX file.
        model: What it was exported from.
        inputs: The example that it was traced with.
        axes: The names of the example's axes.
        fixed: Those of the names whose axes are not free in the graph.
    """
    if find_spec("onnxruntime") is None:
        raise UserError(f"the graph cannot be checked: pip install onnxruntime. {_CURE}")
    comparison, examples = _Comparison(graph, model), [inputs]
    if larger := {a: inputs[0].shape[a] + 1 for a, name in axes.items() if name not in fixed}:
        examples += [resized(inputs, larger), resized(inputs, dict.fromkeys(larger, 1))]
    if any(getattr(module, "binary_input", False) is True for module in model.modules()):
        examples.append([*map(_with_zeros, inputs)])
    for given in examples:
        try:
            model.start(given)
        except REFUSALS:
            if given is inputs:
                raise
            continue  # the model itself does not take that example
        comparison.run(given, model.first_state(given, axes) or tensors_of(model.start(given)[1]))
