"""One layer by the kernels that the compiler of `scan` makes of its step."""

from functools import lru_cache, partial
from types import EllipsisType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.compiler.backends import Backend
from torchnerv.compiler.ir.interpreter import interpret
from torchnerv.compiler.ir.values import Value, wide
from torchnerv.compiler.runtime import self_check
from torchnerv.compiler.runtime.launch import Launch
from torchnerv.compiler.runtime.program import Executable, Program, program_of
from torchnerv.ops.rnn import reference
from torchnerv.ops.rnn.call import Call, LayerCall
from torchnerv.ops.rnn.cells import CELLS, Weights, joined
from torchnerv.ops.rnn.lowered import Lowered, Stack, lower, shapes_of
from torchnerv.utils.masks import step_masks, without_padding
from torchnerv.utils.ranges import require_ids, require_lengths

_LARGEST_TABLE = 256  # ids. The kernel goes over a table's whole gradient after each chunk.


class _Layer(NamedTuple):
    lowered: Lowered
    program: Program
    leaves: list[Value | None]  # of the state's parts, the input, the mask and the weights

    def executable(self, training: bool, backend: Backend) -> Executable:
        floats = (leaf for leaf in self.leaves if leaf and leaf.dtype.is_floating_point)
        return self.program.executable(
            frozenset(floats if training else ()), backend, within_rows=True
        )


@lru_cache(maxsize=256)
def _compiled(stack: Stack) -> _Layer:
    lowered = lower(stack)
    (w_ih, *others), used = lowered.weights[0], stack.input != "projected"
    leaves = [*lowered.loop.carries, lowered.input, lowered.fresh, w_ih if used else None, *others]
    return _Layer(lowered, program_of(lowered.loop), leaves)


def _table_gradient(w_ih: Tensor, ids: Tensor, d_projected: Tensor) -> Tensor:
    if not ids.is_cpu:  # where this neither waits nor depends on the order of atomic sums
        sums = torch.ops.aten.embedding_dense_backward(d_projected, ids, w_ih.shape[1], -1, False)
        return sums.t().contiguous()
    columns: Tensor | EllipsisType = ...
    if ids.numel() < (count := w_ih.shape[1]):
        present, ids = ids.unique(return_inverse=True)
        columns, count = present, len(present)
    sums = w_ih.new_zeros(count, len(w_ih)).index_add_(0, ids.flatten(), d_projected.flatten(0, 1))
    gradient = w_ih.new_zeros(w_ih.shape)
    gradient.t()[columns] = sums
    return gradient


class Kernels(NamedTuple):
    """Both passes of a layer, on a CPU or in Triton."""

    backend: Backend

    def _stack(self, call: LayerCall) -> Stack:
        input, _, weights, _, resets, _, cell = call
        shapes, kind = shapes_of(weights), "features"
        if input.dim() == 2:
            gates, ids = map(int, weights.w_ih.shape)
            in_kernel = ids <= _LARGEST_TABLE and not self.backend.scatters_atomically
            kind = "table" if in_kernel else "projected"
            shapes = (ids, gates) if kind == "table" else (gates, 1), *shapes[1:]
        return Stack(cell, weights.w_hh.dtype, (shapes,), kind, resets is not None)

    def saved_size(self, call: LayerCall) -> int:
        """Return how many numbers `forward` keeps: its tape, and then the number of its threads."""
        kernel = _compiled(self._stack(call)).executable(True, self.backend).forward
        each = kernel.tape_bytes // call.weights.w_hh.itemsize
        return call.input.shape[0] * call.input.shape[1] * each + 1

    def _prepared(
        self, call: LayerCall, training: bool, backward: bool = False
    ) -> tuple[Launch, list[Any]]:
        """Return a launch, and the tensor of each of its leaves."""
        input, hx, weights, lengths, resets, reverse, cell = call
        stack, (steps, batch) = self._stack(call), input.shape[:2]
        layer, w_ih = _compiled(stack), weights.w_ih
        executable = layer.executable(training, self.backend)
        if lengths is not None and not backward:
            require_lengths(lengths, steps)
        if resets is not None and reverse:
            resets = step_masks(lengths, resets, steps, reverse).fresh
        if stack.input != "features":
            require_ids(input := without_padding(input, lengths), w_ih.shape[1])
            if stack.input == "table":
                w_ih = w_ih.t()
            elif not backward or layer.lowered.input in executable.read_back:
                input = F.embedding(input, w_ih.t())
            else:
                input = w_ih.new_empty(len(w_ih)).expand(steps, batch, -1)
        state = CELLS[cell].parts(hx if hx.itemsize >= 4 else hx.float(), weights.w_hh)
        tensors = *state, input, resets, w_ih, *weights[1:]
        pairs = [(leaf, x) for leaf, x in zip(layer.leaves, tensors, strict=True) if leaf]
        loop = layer.program.loop
        launch = Launch(
            layer.program,
            executable,
            [leaf for leaf, _ in pairs],
            [(batch, place.size) for place in (*loop.carries, *loop.results)],
            self.backend.extent(steps, batch, lengths, reverse),
            numbers={},
            batch_major=False,
        )
        return launch, [x for _, x in pairs]

    def _lowering_fault(self, call: LayerCall, training: bool) -> str:
        """Return how the lowered loop differs from the reference on a few frames."""

        def leaf(x: Any) -> Any:
            is_float = x is not None and x.is_floating_point()
            return x.detach().clone().requires_grad_(training) if is_float else x

        def widened(x: Any) -> Any:
            return x.to(wide(x.dtype)) if x is not None and x.is_floating_point() else x

        input, hx, weights, lengths, resets, reverse, cell = call
        steps, rows = slice(self_check.STEPS), slice(self_check.ROWS)
        input, hx = input[steps, rows], self_check.made_up(hx[rows])  # zeros would hide many faults
        input = self_check.made_up(input) if input.is_floating_point() else input
        input, hx, *own = leaves = [*map(leaf, (input, hx, *weights))]
        lengths = None if lengths is None else lengths[rows].clamp(max=len(input))
        rest = lengths, None if resets is None else resets[steps, rows], reverse, cell
        with torch.set_grad_enabled(training):
            launch, tensors = self._prepared(LayerCall(input, hx, Weights(*own), *rest), training)
            known = dict(zip(launch.leaves, tensors, strict=True))
            *state, output = interpret(launch.program.loop, launch.extent, known, {})
            found = output.flatten(2), joined(state).flatten(1)
            expected = reference.layer(
                LayerCall(widened(input), widened(hx), Weights(*map(widened, own)), *rest)
            )
            return self_check.difference(
                found, expected, [x for x in leaves if x is not None], launch
            )

    def has_failed_check(self, call: Call) -> bool:
        """Whether `is_trusted` has found a fault in any of a call's layers."""
        tensors = call.input, call.hx, *(x for own in call.weights for x in own if x is not None)
        training = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        for k, weights in enumerate(call.weights):
            like = call.input if k < call.directions else call.hx  # only its rank counts
            own = LayerCall(like, call.hx, weights, None, call.resets, False, call.cell)
            layer = _compiled(self._stack(own))
            if self_check.has_failed(layer.lowered, layer.executable(training, self.backend)):
                return True
        return False

    def is_trusted(self, call: LayerCall, training: bool) -> bool:
        """Whether the kernels have passed the self-check, which the first such call runs."""
        layer = _compiled(self._stack(call))
        executable = layer.executable(training, self.backend)
        verdict = executable.verdicts.get(executable.forward) and self_check.lowering_verdict(
            layer.lowered, executable
        )
        if verdict is not None or 0 in call.input.shape[:2]:
            return bool(verdict)
        with torch.no_grad():
            launch, tensors = self._prepared(call, training)
        return self_check.is_trusted(launch, lambda: tensors) and self_check.is_lowered_right(
            layer.lowered, launch, partial(self._lowering_fault, call, training)
        )

    def forward(self, call: LayerCall, save: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Return the outputs, the last state, and what `backward` needs if `save` is set."""
        input, hx, weights = call[:3]
        launch, tensors = self._prepared(call, save)
        saved = self.backend.empty((self.saved_size(call) if save else 0,), hx.dtype)
        if save and self.backend.plans_by_threads:
            saved[-1] = torch.get_num_threads()
        elif save:
            has_gaps = launch.executable.forward.tape_bytes > launch.executable.tape_bytes
            saved[0 if has_gaps else -1 :].zero_()  # no result may depend on what its memory held
        if not input.shape[0] * input.shape[1]:
            output = hx.new_empty(*input.shape[:2], weights.w_hh.shape[1])
            return output, hx.clone(memory_format=torch.contiguous_format), saved
        *state, output = launch.forward(tensors, saved if save else None)[0]
        return output, joined(state).to(hx.dtype), saved

    def backward(
        self,
        call: LayerCall,
        d_output: Tensor,
        d_h_n: Tensor,
        saved: Tensor,
        want_input: bool,
        want_weights: bool,
    ) -> tuple[Any, Tensor, list[Any]]:
        """Return the gradients of the input, `hx` and the weights.

        Only those that are wanted have a meaning. The list has None for a weight that is absent.
        """
        input, _, weights, lengths, _, _, cell = call
        (steps, batch), kind, w_ih = input.shape[:2], CELLS[cell], weights.w_ih
        if not steps * batch:
            d_input = d_h_n.new_empty(steps, batch, w_ih.shape[1]) if want_input else None
            zeros = [w if w is None else w.new_zeros(w.shape) for w in weights]
            return d_input, d_h_n.clone(memory_format=torch.contiguous_format), zeros
        # The state's cotangent goes in its place, and so is split and widened in the same way.
        launch, tensors = self._prepared(call._replace(hx=d_h_n), training=True, backward=True)
        loop, x = launch.program.loop, launch.leaves[kind.states]
        looked_up = input.dim() == 2 and x.dtype.is_floating_point
        wanted = {leaf for leaf in launch.leaves if leaf.op == "weight" and want_weights}
        wanted.update(loop.carries)
        if want_weights if looked_up else want_input:
            wanted.add(x)
        cotangents = zip(
            (*loop.carries, *loop.results), (*tensors[: kind.states], d_output), strict=True
        )
        threads = int(saved[-1]) if self.backend.plans_by_threads else None
        found: list[Any] = launch.backward(
            launch.executable.forward.plan(launch.extent, threads),
            [saved],
            tensors,
            [tensor.shape for tensor in tensors],
            dict(cotangents),
            # The self-check has seen only the kernel that gives all gradients.
            None if self.backend.needs_self_check else frozenset(wanted),
        )
        d_hx, d_input = joined(found[: kind.states]).to(d_h_n.dtype), found[kind.states]
        if not want_weights:
            return d_input, d_hx, []
        d_weights: list[Any] = [g for g in found[kind.states + 1 :] if g is not None]
        if looked_up:
            d_weights.insert(0, _table_gradient(w_ih, without_padding(input, lengths), d_input))
        elif input.dim() == 2:
            d_weights[0] = d_weights[0].t().contiguous()
        d_weights = [None if w is None else d_weights.pop(0) for w in weights]
        return d_input, d_hx, d_weights
