"""The definition of a network: each value is kept step by step, and so is a cycle run."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torchnerv.errors import UserError
from torchnerv.nn.network.call import Call, Result
from torchnerv.nn.network.graph import Edge, Port
from torchnerv.nn.network.layers import is_sequence_layer, on_rows, on_sequences, widened
from torchnerv.utils.masks import where


def run(call: Call) -> Result:
    graph, layers, traits, fill, backend, prototype, inputs, state, lengths, resets = call
    (steps, batch), device = call.like.shape[:2], call.like.device
    ends = torch.full([batch], steps, device="cpu") if lengths is None else lengths
    real = (torch.arange(steps, device="cpu")[:, None] < ends).to(device)
    starts = real & (False if resets is None else resets)
    sequence = starts.cumsum(0)  # which of its row's sequences a step is in. 0 is the state's.
    values = {Port(name): dict(enumerate(x)) for name, x in inputs.items()}
    after = dict(state)

    def read(edge: Edge, t: int) -> Tensor:
        if (then := t + edge.delay) == t:
            return values[edge.port][t]
        if then < 0:
            return where(sequence[t] == 0, state[graph.state_key(edge.port)][then], fill)
        if then >= ends.max():
            return call.filled(edge.port, batch)
        found = widened(values[edge.port][then], prototype.dtype)
        return where(real[then] & (sequence[then] == sequence[t]), found, fill)

    def apply(name: str, times: Sequence[int], is_whole: bool = False) -> bool:
        """Run a layer once on the real frames of those steps. Return False if it keeps state."""
        layer, mask = layers[name], real[list(times)]
        arguments = [torch.stack([read(edge, t) for t in times]) for edge in graph.arguments[name]]
        if is_sequence_layer(layer):
            arguments = [where(mask, argument, 0) for argument in arguments]
            results, own = on_sequences(name, layer, arguments, state, lengths, starts[: len(mask)])
            after.update(own)
        else:
            given = [argument[mask] for argument in arguments]
            once = partial(on_rows, layer, given, name in traits.in_place)
            rows = traits.unless_stateful(name, layer, given, once, backend) if is_whole else once()
            if rows is None:
                return False
            results = [r.new_zeros(*mask.shape, *r.shape[1:]).index_put((mask,), r) for r in rows]
        for i, result in enumerate(results):
            values.setdefault(Port(name, i), {}).update(zip(times, result, strict=True))
        return True

    times = range(int(ends.max()))
    for group in graph.groups:
        first = group.layers[0]
        if not group.delay and not traits.habit(first, layers[first]).state:
            if apply(first, times, is_whole=True):
                continue
            if starts.any() or not real[: len(times)].all():
                raise UserError(
                    f"layer {first!r} has begun to keep state in {traits.kept_state(first)}, which "
                    "`lengths` and `resets` reach only from the next call on"
                )
        for t in times if group.delay <= 0 else reversed(times):
            for name in group.layers:
                apply(name, [t])

    for port in graph.history:
        past = state[graph.state_key(port)]
        for t in times:
            kept = where(~starts[t].expand(len(past), -1), past, fill)
            shifted = torch.cat([kept[1:], values[port][t][None]])
            past = where(real[t].expand(len(past), -1), shifted, past)
        after[graph.state_key(port)] = past

    outputs = {}
    for edge in graph.outputs:
        found = [read(edge, t) for t in times]
        padded = torch.stack(found + found[:1] * (steps - len(times)))
        outputs[edge.text] = where(real, padded, padded.new_zeros(()))
    return outputs, after
