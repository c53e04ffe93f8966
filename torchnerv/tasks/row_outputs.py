"""Any model's outputs for a task's batches, as one row for each row of the data."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv.errors import UserError
from torchnerv.serialization.flat_model import REFUSALS
from torchnerv.tasks.calling import Batch, Caller
from torchnerv.utils.trees import tensors_of

Call = Callable[[nn.Module, Batch, Any], tuple[Tensor, Any]]
"""A `Caller`, or what takes its place: from a model, a batch and a state to outputs and a state."""


def has_lanes(batch: Batch) -> bool:
    """Whether the batch has `resets` or `lengths` for inputs of `[time, batch, ...]`."""
    shape = tensors_of(batch["inputs"])[0].shape
    if "resets" in batch:
        return batch["resets"].shape == shape[:2]
    return "lengths" in batch and len(shape) > 1 and len(batch["lengths"]) == shape[1]


@dataclass
class _Sequence:
    parts: list[Tensor] = field(default_factory=list)  # those not handed out yet
    ended: bool = False


class _Lanes:
    """Puts sequences that run side by side one after the other.

    They come out by their first step, and then by their lane. That is the order in which an
    unshuffled `SequenceBuffer` took them from its reader.
    """

    def __init__(self) -> None:
        self._waiting: deque[_Sequence] = deque()
        self._running: dict[int, _Sequence] = {}  # by lane

    def add(self, outputs: Tensor, lengths: list[int], resets: Tensor) -> None:
        begun = []
        for lane, length in enumerate(lengths):
            starts = resets[:length, lane].nonzero()[:, 0].tolist()
            for start, stop in pairwise(sorted({0, *starts, length})):
                if resets[start, lane] or lane not in self._running:
                    self._running.get(lane, _Sequence()).ended = True
                    self._running[lane] = _Sequence()
                    begun.append((start, lane, self._running[lane]))
                self._running[lane].parts.append(outputs[start:stop, lane].clone())
        self._waiting.extend(sequence for *_, sequence in sorted(begun, key=lambda b: b[:2]))

    def ready(self, last: bool = False) -> Iterator[Tensor]:
        """Hand out the rows that no earlier sequence's rows are still to come before."""
        while self._waiting:
            first = self._waiting[0]
            parts, first.parts = first.parts, []
            yield from parts
            if not (first.ended or last):
                return
            self._waiting.popleft()


class RowOutputs:
    """Runs a model over batches, and yields its outputs on the host in parts of `[rows, ...]`.

    The state is carried from batch to batch, as in validation. Steps beyond `lengths` are dropped,
    and each sequence's steps come together, in the readers' order.

    Args:
        model: In evaluation mode, on the batches' device.
        batches: A task's, unshuffled. They need no targets.
        by_rows: The batches have their rows on the first axis, whatever else they look like.
        call: By default the model's `Caller`.

    Attributes:
        scores_classes: Whether the latest batch's targets are the ids of classes that the outputs'
            last axis scores. None without targets.

    Example:
        >>> batches = [{"inputs": torch.zeros(4, 3)}] * 2
        >>> torch.cat([*RowOutputs(nn.Linear(3, 1), batches)]).shape
        torch.Size([8, 1])
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Batch],
        by_rows: bool = False,
        call: Call | None = None,
    ) -> None:
        self._model, self._batches, self._by_rows = model, batches, by_rows
        self._call = call or Caller(model)
        self.scores_classes: bool | None = None

    @torch.no_grad()
    def _run(self, batch: Batch, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        try:
            outputs, state = self._call(self._model, batch, state)
        except UserError:
            raise
        except REFUSALS as error:
            raise UserError(
                f"the model cannot take inputs of {x.dtype} {list(x.shape)}: {error}"
            ) from error
        if not isinstance(outputs, Tensor):
            raise UserError(f"the model must return a tensor, got a {type(outputs).__name__}")
        if isinstance(targets := batch.get("targets"), Tensor):
            ids = not targets.is_floating_point()
            self.scores_classes = ids and targets.shape == outputs.shape[:-1]
        return outputs.cpu(), state

    def _in_lanes(self, batch: Batch, x: Tensor, outputs: Tensor, state: Any) -> bool:
        """Whether the outputs are `[time, batch, ...]`."""
        if self._by_rows or x.dim() < 2 or outputs.shape[:2] != x.shape[:2]:
            return False
        carried = tensors_of(state)
        if has_lanes(batch) or not carried:
            return has_lanes(batch)
        # A state of `[layers, batch, ...]` or `[batch, width]` shows which axis the batch is.
        sizes = carried[0].shape
        return outputs.dim() > 2 and sizes[len(sizes) > 2 :][:1] == x.shape[1:2]

    def __iter__(self) -> Iterator[Tensor]:
        lanes, state, in_lanes = _Lanes(), None, None
        for batch in self._batches:
            if not (inputs := tensors_of(batch["inputs"])):
                raise UserError(f"the inputs must be tensors, got {type(batch['inputs']).__name__}")
            if not (x := inputs[0]).numel():
                continue
            outputs, state = self._run(batch, x, state)
            if in_lanes is None:  # once, since a short last batch can look like the other kind
                in_lanes = self._in_lanes(batch, x, outputs, state)
            if in_lanes and outputs.shape[:2] == x.shape[:2]:
                steps, width = x.shape[:2]
                resets = torch.zeros(steps, width, dtype=torch.bool)
                resets[0] = "lengths" in batch  # without resets, each is a padded sequence
                lengths = torch.as_tensor(batch.get("lengths", [steps] * width)).tolist()
                lanes.add(outputs, lengths, batch.get("resets", resets).cpu())
                yield from lanes.ready()
                continue
            padded = not self._by_rows and has_lanes(batch)  # and one output for each sequence
            if (
                in_lanes
                or (padded and "resets" in batch)
                or outputs.shape[:1] != (x.shape[padded],)
            ):
                raise UserError(
                    f"the model gives {list(outputs.shape)} for inputs of {list(x.shape)}, which "
                    "is not an output for each row"
                )
            yield outputs
        yield from lanes.ready(last=True)
