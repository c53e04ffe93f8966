"""A model as an ONNX file, with its state as further inputs and outputs."""

import json
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv._compat import pytree
from torchnerv.errors import UserError
from torchnerv.nn import Network
from torchnerv.utils import extras
from torchnerv.utils.atomic import replacing

SUFFIX = ".onnx"


class _Flat(nn.Module):
    """Takes and returns tensors only. Of a dict of outputs, it gives the first."""

    def __init__(self, model: nn.Module, structure: Any) -> None:
        super().__init__()
        self.model, self._structure = model, structure

    def forward(self, inputs: Tensor, state: list[Tensor]) -> tuple[Tensor, ...]:
        if self._structure is None:
            outputs, after = self.model(inputs), []
        else:
            outputs, after = self.model(inputs, pytree.tree_unflatten(state, self._structure))
        first = next(iter(outputs.values())) if isinstance(outputs, Mapping) else outputs
        return first, *pytree.tree_leaves(after)


def has_cycles(model: nn.Module) -> bool:
    networks = (module for module in model.modules() if isinstance(module, Network))
    return any(group.delay for network in networks for group in network.graph.groups)


@torch.no_grad()
def _first_state(model: nn.Module, inputs: Tensor) -> Any:
    if isinstance(model, Network):
        return model.initial_state(inputs.shape[1])
    return pytree.tree_map(torch.zeros_like, model(inputs, None)[1])


def write(
    path: Path,
    model: nn.Module,
    inputs: Tensor,
    axes: dict[int, str],
    recurrent: bool,
    metadata: dict[str, Any],
) -> None:
    """
    Args:
        inputs: An example, whose free axes are longer than 1.
        axes: The names of those axes, by their numbers.
        metadata: Its values are stored as JSON.
    """
    extras.require("onnxscript", "onnx")
    state, structure = pytree.tree_flatten(_first_state(model, inputs)) if recurrent else ([], None)
    names = ["state"] if len(state) == 1 else [f"state_{i}" for i in range(len(state))]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists operators that it skips
    with warnings.catch_warnings(action="ignore"):
        try:
            program: Any = torch.onnx.export(
                _Flat(model, structure).eval(),
                (inputs, state),
                input_names=["inputs", *names],
                output_names=["outputs", *(f"next_{name}" for name in names)],
                dynamic_shapes=(axes, [{1: "batch"}] * len(state)),
                optimize=False,  # it would unpack binary weights into the file
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise UserError(f"the model cannot be exported to ONNX: {cause}") from error
    graph = program.model.graph
    if fixed := [name for axis, name in axes.items() if type(graph.inputs[0].shape[axis]) is int]:
        raise UserError(f"the model's code holds for only one size of its {fixed[0]} axis")
    # Each node's notes have the stack that made it, with this machine's paths.
    extras.require("onnx_ir.passes.common", "onnx").ClearMetadataAndDocStringPass()(program.model)
    if state:
        firsts = (float(tensor.flatten()[0]) for tensor in state)
        metadata = metadata | {"initial_state": dict(zip(names, firsts, strict=True))}
    program.model.metadata_props.update({key: json.dumps(v) for key, v in metadata.items()})
    with replacing(path) as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
