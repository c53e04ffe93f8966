"""The operators that stand for a whole scan in a compiled graph, forward and backward.

The forward one runs `scan` with autograd on, and keeps that graph for as long as its token lives.
"""

import uuid
import weakref
from collections.abc import Sequence
from itertools import compress, count, islice
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchnerv._compat.modes import (
    autograd_within_operator,
    tracing_with_fakes,
    unknown_numbers_allowed,
    without_modes,
)
from torchnerv.compiler.frontend.recording.recorder import Recorder
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.call import checked
from torchnerv.loops.reference import PlainLoop
from torchnerv.loops.row_state import refusal
from torchnerv.loops.run import run_graph
from torchnerv.utils.operators import define

_BODIES: dict[str, "Body"] = {}
_GRAPHS: dict[int, tuple[list[Tensor], list[Tensor]]] = {}
_TOKENS = count()


class Body:
    """A step that Dynamo has traced, which takes its carries, its frames and its free operands.

    Attributes:
        name: Unique, so that no cache of the compiler's takes another process's step for this one.
        writes: Whether it changes an operand or sets a hook, which an operator must not.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        carries: int,
        frames: int,
        examples: list[Any],
        dim: int,
        reverse: bool,
        backend: str,
        warn: bool,
        masks: str,
    ) -> None:
        self._module, self._carries, self._own = module, carries, carries + frames
        self._dim, self._reverse, self._backend, self._warn = dim, reverse, backend, warn
        tensors = [x for x in examples if isinstance(x, Tensor)]
        ranks = (x.dim() + (carries <= k < self._own) for k, x in enumerate(tensors))
        self.kinds = [(rank, x.dtype, x.device) for rank, x in zip(ranks, tensors, strict=True)]
        self._is_tensor = [isinstance(x, Tensor) for x in examples]
        device = next((x.device.type for x in tensors if not x.is_cpu), "cpu")
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self.name, self.writes = uuid.uuid4().hex, False
        try:
            with without_modes(tensors), (recorder := Recorder(dry_run=True)).listening():
                module(*examples)
            self.writes = any(
                reading.function is Tensor.register_hook for reading in recorder.readings
            )
        except Unsupported as found:
            self.writes, written = True, found.written
            if masks and written is not None and written.dim() and not written.requires_grad:
                raise refusal(masks, "it writes to a tensor in place") from None
        _BODIES[self.name] = self

    def reached(self, given: Sequence[bool]) -> list[bool]:
        """Return for each tensor among the operands whether a result that is `given` reads it."""
        nodes = list(self._module.graph.nodes)
        operands, (carry, ys) = nodes[: len(self._is_tensor)], nodes[-1].args[0]
        found = {*compress((*carry, *ys), given), *compress(operands[: len(carry)], given)}
        for _ in range(len(carry) + 1):
            found |= {
                after for before, after in zip(operands, carry, strict=False) if before in found
            }
            for node in reversed(nodes):
                found.update(node.all_input_nodes if node in found else ())
        return [node in found for node in compress(operands, self._is_tensor)]

    def operands(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Any]:
        sources = iter(numbers), iter(tensors)
        return [next(sources[is_tensor]) for is_tensor in self._is_tensor]

    def run(
        self, operands: list[Any], lengths: Tensor | None, steps: int, unrolled: bool = False
    ) -> list[Tensor]:
        init, xs = operands[: self._carries], operands[self._carries : self._own]
        free, forward = operands[self._own :], self._module.forward

        def step(carry: Any, x: Any) -> Any:
            after, ys = forward(*carry, *x, *free)
            return tuple(after), tuple(ys)

        call = checked(step, tuple(init), tuple(xs), steps, 0, self._reverse, lengths)
        call = call._replace(dim=self._dim)
        with torch.autocast(*self._autocast):
            if unrolled:
                carry, _, ys = PlainLoop(call).finish()
            else:
                carry, _, ys = run_graph(call, self._backend, free, self._warn, self.name)
        return [*carry, *ys]

    def fake_results(self, operands: list[Any], steps: int) -> list[Tensor]:
        frames = (x.new_empty(x.shape[1:]) for x in operands[self._carries : self._own])
        with torch.autocast(*self._autocast), torch.no_grad(), unknown_numbers_allowed(operands):
            carry, ys = self._module(*operands[: self._carries], *frames, *operands[self._own :])
        stacked = (y.new_empty(steps, *y.shape).movedim(0, self._dim) for y in ys)
        return [x.new_empty(x.shape) for x in (*carry, *stacked)]

    def owned(self, results: list[Tensor]) -> list[Tensor]:
        """Return dense results that the compiler may overwrite. A carry may have been saved."""
        dense = torch.contiguous_format
        return [
            x.detach().to(memory_format=dense, copy=k < self._carries).contiguous()
            for k, x in enumerate(results)
        ]


def _forward(
    name: str,
    tensors: list[Tensor],
    numbers: list[int],
    lengths: Tensor | None,
    steps: int,
    needs: list[bool],
) -> list[Tensor]:
    body, token = _BODIES[name], torch.tensor(number := next(_TOKENS), device="cpu")
    with autograd_within_operator(), torch.set_grad_enabled(any(needs)):
        if any(needs):  # the compiler may reuse an operand's memory before the backward pass
            kept = (
                x.detach() if isinstance(x, nn.Parameter) else x.detach().clone() for x in tensors
            )
            tensors = [x.requires_grad_(needed) for x, needed in zip(kept, needs, strict=True)]
        results = body.run(body.operands(tensors, numbers), lengths, steps)
    if any(needs):
        _GRAPHS[number] = [x for x in tensors if x.requires_grad], results
        weakref.finalize(token.untyped_storage(), _GRAPHS.pop, number, None)
    return [*body.owned(results), token]


def _fake_forward(
    name: str, tensors: list[Tensor], numbers: list[int], _: Any, steps: int, needs: list[bool]
) -> list[Tensor]:
    body = _BODIES[name]
    return [
        *body.fake_results(body.operands(tensors, numbers), steps),
        torch.empty((), dtype=torch.int64, device="cpu"),
    ]


def _backward(
    name: str, token: Tensor, cotangents: list[Tensor | None], sizes: list[int], needs: list[bool]
) -> list[Tensor]:
    wanted, results = _GRAPHS[int(token)]
    pairs = zip(results, cotangents, strict=True)
    live = [(y, g) for y, g in pairs if g is not None and y.requires_grad]
    if not live:
        return [x.new_zeros(x.shape) for x in wanted]
    ys, given = zip(*live, strict=True)
    with autograd_within_operator():
        gradients = torch.autograd.grad(
            ys, wanted, given, retain_graph=True, materialize_grads=True
        )
    return [g.detach().clone(memory_format=torch.contiguous_format) for g in gradients]


def _fake_backward(
    name: str, token: Tensor, _: Any, sizes: list[int], needs: list[bool]
) -> list[Tensor]:
    each, kinds = iter(sizes), compress(_BODIES[name].kinds, needs)
    return [
        torch.empty([*islice(each, rank)], dtype=dtype, device=device)
        for rank, dtype, device in kinds
    ]


# The first may draw random numbers, so the compiler must not repeat it. Both decide on the host.
_TAGS = torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe
_FORWARD = define("scan", _forward, _fake_forward, _TAGS)
_BACKWARD = define("scan_backward", _backward, _fake_backward, _TAGS[1:])


class _CompiledScan(torch.autograd.Function):
    """Joins the two operators to autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        name: str,
        numbers: list[int],
        lengths: Tensor | None,
        steps: int,
        needs: list[bool],
        *tensors: Tensor,
    ) -> Any:
        *results, token = _FORWARD(name, list(tensors), numbers, lengths, steps, needs)
        ctx.name, ctx.needs = name, needs
        ctx.sizes = [size for x in compress(tensors, needs) for size in x.shape]
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = iter(
            _BACKWARD(ctx.name, *ctx.saved_tensors, list(cotangents), ctx.sizes, ctx.needs)
        )
        found = [next(gradients) if needed else None for needed in ctx.needs]
        reached = _BODIES[ctx.name].reached([g is not None for g in cotangents])
        return *[None] * 5, *(g if used else None for g, used in zip(found, reached, strict=True))


def call_body(body: Body, operands: list[Any], lengths: Tensor | None, steps: int) -> list[Tensor]:
    """Return a scan's last carries and its outputs, from within a graph that is traced or run."""
    if not tracing_with_fakes():
        return body.run(operands, lengths, steps)
    if body.writes:
        return body.run(operands, lengths, int(steps), unrolled=True)
    tensors = [x for x in operands if isinstance(x, Tensor)]
    numbers = [x for x in operands if not isinstance(x, Tensor)]
    needs = [torch.is_grad_enabled() and x.requires_grad for x in tensors]
    return list(_CompiledScan.apply(body.name, numbers, lengths, steps, needs, *tensors))
