"""The steps of a wide loop, in which torch's products take turns with kernels, as a CUDA graph.

The kernels find a call's tensors through a table in memory, and do nothing past its last step. So
one graph serves any tensors and several lengths. Only the weights are copied to where it has them.
"""

import threading
from collections.abc import Hashable
from typing import Any

import torch

from torchnerv._compat.modes import products_may_use_tf32
from torchnerv._compat.tensors import for_each
from torchnerv.compiler.backends.triton import buffers
from torchnerv.compiler.backends.triton.capture import captured
from torchnerv.compiler.backends.triton.code import Code
from torchnerv.compiler.backends.triton.stages import Stages
from torchnerv.compiler.ir.loop import Arguments
from torchnerv.compiler.ir.schedule import Phase
from torchnerv.utils.recent import Recent
from torchnerv.utils.transfer import capturing

_MOST_GRAPHS = 32  # of one pass, for each batch size and stream
_MOST_SETTINGS = 4  # of those


def rounded_up(steps: int) -> int:
    """Return the length of the graph that serves a call, which is at most an eighth more."""
    unit = 1 << max(0, steps.bit_length() - 4)
    return steps + -steps % unit


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and not capturing(device)


def stream_of(device: torch.device) -> Hashable:
    return torch.cuda.current_stream(device)


class _Fixed:
    """The memory whose addresses graphs hold, and those graphs by their lengths."""

    def __init__(self, stages: Stages, batch: int, device: torch.device) -> None:
        self._stages, self._batch, layout = stages, batch, stages.layout
        weights = {product.weight for product in stages.strategy.schedule.products(Phase.LOOP)}
        with torch.inference_mode(False):  # or a later call could not write to them
            self.table = torch.empty(len(layout.parameters), dtype=torch.long, device=device)
            self.shared = buffers.new_buffer(layout, "shared", batch, device)
            self.weights = {w: torch.empty(w.shape, dtype=w.dtype, device=device) for w in weights}
        self.graphs, self.lock = Recent[int, Any](_MOST_GRAPHS), threading.Lock()

    def run(self, steps: range) -> None:
        """Launch the steps, of which the last only ends the one before it."""
        for k in steps:
            for code, products in self._stages.phases[Phase.LOOP]:
                assert code
                code.launch(buffers.grid_of(code, self._batch), {"table": self.table, "k": k})
                if k == steps[-1]:
                    return
                for product in products:
                    buffers.multiply(
                        self._stages.layout, {"shared": self.shared}, self.weights, product
                    )


class Replay:
    """Runs the loop of a `graph` strategy."""

    def __init__(self, stages: Stages) -> None:
        self._stages, self.fill = stages, Code.filling_table(stages.layout.parameters)
        self._fixed = Recent[Hashable, _Fixed](_MOST_SETTINGS)

    def _fixed_for(self, batch: int, device: torch.device) -> _Fixed:
        if not has_graphs(device):
            return _Fixed(self._stages, batch, device)
        key = batch, device, stream_of(device), products_may_use_tf32()
        return self._fixed.get(key) or self._fixed.put(key, _Fixed(self._stages, batch, device))

    def __call__(self, arguments: dict[str, Any], tensors: Arguments, device: torch.device) -> None:
        steps, batch = arguments["steps"], arguments["batch"]
        code = self._stages.phases[Phase.LOOP][0].code
        assert code
        fixed = self._fixed_for(batch, device)
        scratch = buffers.scratch_for(code, buffers.grid_of(code, batch), device)
        with fixed.lock:
            own = {"table": fixed.table, "shared": fixed.shared, "scratch": scratch}
            self.fill.launch([1], arguments | own)
            weights = [tensors[weight].view(weight.shape) for weight in fixed.weights]
            for_each("copy_", [*fixed.weights.values()], weights)
            if not has_graphs(device):
                fixed.run(range(steps + 1))
                return
            if (graph := fixed.graphs.get(length := rounded_up(steps))) is None:
                idle, real = range(steps + 1, steps + 3), range(length + 1)
                graph = captured(device, lambda: fixed.run(idle), lambda: fixed.run(real))
                fixed.graphs.put(length, graph)
            graph.replay()
