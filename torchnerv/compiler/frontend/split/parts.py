"""Makes each part of a split step a step of its own, and lowers those that become kernels."""

import copy
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv.compiler.frontend.lowering.lower import Lowered
from torchnerv.compiler.frontend.lowering.operations import OPERATIONS
from torchnerv.compiler.frontend.lowering.rows import MixesRows
from torchnerv.compiler.frontend.recording.custom_functions import Custom
from torchnerv.compiler.frontend.recording.trace import Operation, Slot, Trace
from torchnerv.compiler.frontend.split.arrange import Group, Way, arranged, groups_of
from torchnerv.compiler.frontend.split.dataflow import Dataflow, Item, Node, slots_read
from torchnerv.compiler.unsupported import Unsupported

Lower = Callable[[Trace, Sequence[Custom], Sequence[Slot], int, bool], Lowered]
"""Lowers a trace, given its custom gradients, results, number of carries, and `whole_batch`."""

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_LARGE_OPERAND = 2**16  # elements in one step
_CHANNEL_BLOCK = 16  # to which torch's convolutions on a CPU pad their channels
_MANY_ROWS = 8  # from which a kernel, whose threads split the rows, keeps a processor busy
_DEPENDING_ON_GRADIENTS = "linalg", "attention", "rnn", "lstm", "bag", "transformer", "ctc"
_ORDERING = {"sort", "topk", "median", "nanmedian"}


class Carry(NamedTuple):
    """A carry of the whole step, with the slots of the values that enter and leave a step."""

    number: int
    before: Slot
    after: Slot


class Part(NamedTuple):
    """Some of a step's work.

    Attributes:
        items: What it does, in order. In torch, a carry only delays a value, and is one of these.
        inputs, outputs: What it gets of each step, and what it gives for later parts.
        spent: The inputs that no later part reads.
        lowered: For a kernel, its loop.
        refusal: For a stepped part, why it is no kernel.
    """

    way: Way
    items: list[Item | Carry]
    carries: list[Carry]
    inputs: list[Slot]
    outputs: list[Slot]
    spent: Sequence[Slot] = ()
    lowered: Lowered | None = None
    refusal: Unsupported | None = None

    @property
    def operations(self) -> tuple[Operation, ...]:
        return tuple(item for item in self.items if not isinstance(item, Custom | Carry))

    def as_trace(self, whole: Trace, values: list[object]) -> Trace:
        """Return a trace of this part alone, whose slots stand for these values."""
        trace = copy.copy(whole)
        trace.given = (*(carry.before for carry in self.carries), *self.inputs)
        trace.operations, trace.values, trace.state = self.operations, values, {}
        return trace


class Split(NamedTuple):
    """A step as parts, each of which reads only those before it. It holds none of a call's memory.

    Attributes:
        inputs, outputs: The slots of the step's `x` and `y`.
        varying: The slots that have another value at each step.
        examples: A tensor on the meta device for each slot that has a tensor.
        script: The random operations and the tests, in the order of the step.
        step_bytes: What the largest tensor that is stacked has of one step.
        gains_in_torch: Whether it leaves work to torch that a kernel would do more slowly.
        may_depend_on_gradients: Whether torch might have taken other operators if more of their
            arguments had required a gradient, as it does for eigenvalues and attention.
    """

    parts: list[Part]
    inputs: list[Slot]
    outputs: list[Slot]
    varying: set[Slot]
    examples: list[Tensor | None]
    script: list[Operation]
    step_bytes: int
    gains_in_torch: bool
    may_depend_on_gradients: bool

    @property
    def has_indices(self) -> bool:
        """Whether any integers vary, which may be indices."""
        examples = filter(lambda x: x is not None, (self.examples[x.number] for x in self.varying))
        return any(x.dtype in (torch.int32, torch.int64) for x in examples)  # type: ignore[union-attr]


def _is_thin_convolution(operation: Operation, values: Sequence[Any]) -> bool:
    """Whether a CPU kernel is faster, since the images' channels do not fill torch's blocks."""
    operator, encoded, *_ = operation
    if operator.name != "convolution" or (images := values[encoded[0].number]).dim() != 4:
        return False
    is_transposed = encoded[6].value
    return not is_transposed and len(images) >= _MANY_ROWS and images.shape[1] < _CHANNEL_BLOCK


def is_faster_in_torch(operation: Operation, values: Sequence[Any], on_gpu: bool = False) -> bool:
    """Whether an operation on no cycle should be left to torch, even if a kernel can do it."""
    operator, encoded, *_ = operation
    if not on_gpu and _is_thin_convolution(operation, values):
        return False
    if operator.name == "convolution":  # but for a short filter for each channel
        return values[encoded[1].number].dim() > 3 or encoded[-1] == 1
    is_training = operator.is_batch_norm and encoded[5].value
    is_of_images = is_training or "pool" in operator.name or "upsample" in operator.name
    # A CPU's kernel sorts several times as fast as torch, but leaves kthvalue's ties to the loop.
    return operator.name == "kthvalue" or (on_gpu and (is_of_images or operator.name in _ORDERING))


def _needs_torch(flow: Dataflow, node: Node, dtypes: Collection[torch.dtype]) -> bool:
    tensors = [*map(flow.example, (*node.reads, *node.makes))]
    has_entries = all(own[0].pure in OPERATIONS or own[0].is_test for own in node.operations)
    return not has_entries or any(x.dtype not in dtypes or not x.numel() for x in tensors)


def _shrinks(flow: Dataflow, node: Node) -> bool:
    """Whether it gives much less than it reads, as a sum does, and is no product."""
    read, made = (sum(flow.example(x).numel() for x in own) for own in (node.reads, node.makes))
    return 8 * made < read and not any(own[0].name in _PRODUCTS for own in node.operations)


def _is_large_product(flow: Dataflow, node: Node) -> bool:
    """Whether it is a product that would oblige the kernel before it to keep a large tape."""
    varying = (flow.example(x).numel() for x in node.reads if x in flow.varying)
    is_product = any(own[0].name in ("mm", "addmm") for own in node.operations)
    return is_product and max(varying, default=0) >= _LARGE_OPERAND


class _Builder:
    """Builds the parts of one step."""

    def __init__(self, flow: Dataflow, lower: Lower) -> None:
        self._flow, self._lower = flow, lower
        self._positions = {node: k for k, node in enumerate(flow.nodes)}
        self._owners: dict[Slot, Group] = {}  # for each result, who is to blame if it is refused

    def part(self, way: Way, groups: Sequence[Group]) -> Part:
        flow, items, known = self._flow, list[Item | Carry](), set[Slot]()
        owners = {node: group for group in groups for node in group.nodes}
        nodes = [*owners] if way is Way.TORCH else sorted(owners, key=self._positions.__getitem__)

        def take_views(slots: Iterable[Slot], group: Group) -> None:
            for slot in slots:
                if slot in flow.views and slot not in known:
                    take_views(slots_read(view := flow.views[slot]), group)
                    items.append(view)
                    known.update(view[4])
                    self._owners |= dict.fromkeys(view[4], group)

        carries = list[Carry]()
        for node in nodes:
            take_views(node.reads, group := owners[node])
            for item in node.items:
                take_views(slots_read(item), group)
                items.append(item)
            self._owners |= dict.fromkeys(node.makes, group)
            if (number := node.carry) is not None:
                carry = Carry(number, flow.carries[number], flow.next_carries[number])
                (items if way is Way.TORCH else carries).append(carry)
        made = dict.fromkeys(slot for node in nodes for slot in node.makes)
        read = dict.fromkeys(flow.base(slot) for node in nodes for slot in node.reads)
        others = {reader for group in groups for reader in group.readers}.difference(groups)
        needed = {flow.base(x) for other in others for node in other.nodes for x in node.reads}
        refusal = next(filter(None, (group.refusal for group in groups)), None)
        inputs, outputs = [x for x in read if x not in made], [x for x in made if x in needed]
        return Part(way, items, carries, inputs, outputs, refusal=refusal)

    def lowered(self, way: Way, groups: Sequence[Group]) -> Part:
        """Return a part with its loop, or raise `Unsupported`."""
        part, flow = self.part(way, groups), self._flow
        trace = part.as_trace(flow.trace, flow.values)
        trace.places = flow.places
        customs = [item for item in part.items if isinstance(item, Custom)]
        results = [*(carry.after for carry in part.carries), *part.outputs]
        whole_batch = way is Way.WHOLE_BATCH
        return part._replace(
            lowered=self._lower(trace, customs, results, len(part.carries), whole_batch)
        )

    def choose_way(self, cycle: Group) -> None:
        """Find the best way in which a cycle runs by itself."""
        try:
            try:
                cycle.way = self.lowered(Way.KERNEL, [cycle]).way
            except MixesRows:
                cycle.way = self.lowered(Way.WHOLE_BATCH, [cycle]).way
        except Unsupported as refusal:
            cycle.way = Way.STEPPED
            cycle.refusal = Unsupported(refusal.reason, refusal.cure, refusal.place)

    def _take_out(self, groups: Sequence[Group], refusal: Unsupported) -> None:
        """Make a kernel's part smaller, by what is to blame for its refusal."""
        guests = [group for group in groups if not group.is_cycle]
        if (blamed := self._owners.get(refusal.slot)) in guests:
            guests = [blamed]
        elif not guests and all(group.is_apart for group in groups):
            raise refusal
        for group in guests:
            group.way, group.is_apart = Way.TORCH, False
        for group in () if guests else groups:
            group.is_apart = True

    def parts(self, groups: list[Group]) -> list[Part]:
        known: dict[tuple[Group, ...], Part] = {}
        while True:
            parts = []
            for way, own in arranged(groups):
                try:
                    if (key := tuple(own)) not in known:
                        known[key] = (self.lowered if way.is_kernel else self.part)(way, own)
                except Unsupported as refusal:
                    self._take_out(own, refusal)
                    break
                parts.append(known[key])
            else:
                return parts


def _on_meta(x: object) -> Tensor | None:
    if not isinstance(x, Tensor):
        return None
    return torch.empty(x.shape, dtype=x.dtype, device="meta", requires_grad=x.requires_grad)


def split(flow: Dataflow, lower: Lower, dtypes: Collection[torch.dtype], on_gpu: bool) -> Split:
    """Return the parts of a step.

    Args:
        dtypes: Those that the kernels have.
    """
    groups, builder = groups_of(flow), _Builder(flow, lower)
    gains_in_torch = False
    for group in groups:
        node = group.nodes[0]
        if group.is_cycle:
            builder.choose_way(group)
        elif any(is_faster_in_torch(own, flow.values, on_gpu) for own in node.operations):
            group.way, gains_in_torch = Way.TORCH, True
        elif (
            _needs_torch(flow, node, dtypes)
            or not (node.items or node.makes)
            or (not on_gpu and _is_large_product(flow, node))
        ):
            group.way = Way.TORCH
        elif any(_is_thin_convolution(own, flow.values) for own in node.operations):
            # It mixes the channels, which a batch norm beside it takes for its rows.
            group.way, group.is_apart = Way.KERNEL, True
        elif node.carry is None:
            group.follows_readers = not _shrinks(flow, node)
        else:  # a kernel would take what reads a delayed value for part of its loop
            group.follows_readers = node.reads == node.makes
    parts, examples = builder.parts(groups), [*map(_on_meta, flow.values)]
    last_readers = {slot: k for k, part in enumerate(parts) for slot in part.inputs}
    for k, part in enumerate(parts):
        spent = [x for x in part.inputs if last_readers[x] == k and x not in flow.outputs]
        parts[k] = part._replace(spent=spent)
    in_torch = (x for part in parts if part.way is Way.TORCH for x in part.operations)
    stacked = {*last_readers, *(flow.base(slot) for own in in_torch for slot in own[4])}
    step_bytes = max([1, *(flow.example(slot).nbytes for slot in stacked)])
    names = (own[0].name for part in parts if not part.lowered for own in part.operations)
    may_depend = any(word in name for name in names for word in _DEPENDING_ON_GRADIENTS)
    fields = flow.inputs, flow.outputs, flow.varying, examples, flow.script
    return Split(parts, *fields, step_bytes, gains_in_torch, may_depend)
