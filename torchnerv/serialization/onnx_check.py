"""Runs an exported graph in ONNX Runtime beside the model, before the file is written."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnerv.errors import UserError
from torchnerv.serialization.flat_model import REFUSALS, Axes, FlatModel, resized
from torchnerv.utils import extras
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


@torch.no_grad()
def _compare(session: Any, model: FlatModel, inputs: list[Tensor], state: list[Tensor]) -> None:
    """Make one call, and with a state a second one that goes on from the first."""
    names, theirs = [given.name for given in session.get_inputs()], _arrays(state)
    for _ in range(2 if state else 1):
        feed = dict(zip(names, [*_arrays(inputs), *theirs], strict=True))
        found = _in_runtime(session.run, None, feed)
        expected = model([x.clone() for x in inputs], state)
        for output, *pair in zip(session.get_outputs(), found, _arrays(expected), strict=True):
            if difference := _difference(*pair):
                raise UserError(
                    f"the graph is not the model: for inputs of {list(inputs[0].shape)}, "
                    f"{output.name} {difference} in ONNX Runtime. {_CURE}"
                )
        outputs = len(found) - len(state)
        state, theirs = list(expected[outputs:]), found[outputs:]


def _in_runtime(function: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:  # its errors have no narrower base class
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"ONNX Runtime cannot run the graph: {cause}. {_CURE}") from error


def check_graph(graph: bytes, model: FlatModel, inputs: list[Tensor], axes: Axes) -> None:
    """Raise a `UserError` unless the graph gives the model's results, also at other sizes.

    Args:
        graph: The contents of the ONNX file.
        model: What it was exported from.
        inputs: The example that it was traced with.
        axes: The axes of that which are free in the graph.
    """
    if find_spec("onnxruntime") is None:
        raise UserError(f"the graph cannot be checked: pip install onnxruntime. {_CURE}")
    runtime = extras.require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # what goes wrong is raised as well
    session = _in_runtime(runtime.InferenceSession, graph, options, ["CPUExecutionProvider"])
    shape = inputs[0].shape
    for sizes in ({}, {axis: shape[axis] + 1 for axis in axes}, dict.fromkeys(axes, 1)):
        given = resized(inputs, sizes)
        try:
            model.start(given)
        except REFUSALS:
            continue  # the model itself does not take that size
        state = model.first_state(given, axes)
        _compare(session, model, given, state or tensors_of(model.start(given)[1]))
