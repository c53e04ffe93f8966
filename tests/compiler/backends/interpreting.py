"""A whole backend, which runs a schedule's loop in the interpreter, a step at a time."""

from functools import cache

import torch

from torchnerv.compiler.backends import Backend, Kernel
from torchnerv.compiler.ir.interpreter import evaluate, outside_values
from torchnerv.compiler.ir.loop import ROLES, first_of, last_of
from torchnerv.compiler.ir.printer import text_of
from torchnerv.utils.masks import where


class InterpretingKernel(Kernel):
    def __init__(self, schedule):
        self.schedule, self.source = schedule, text_of(schedule.loop)
        self.tape_bytes = sum(leaf.size for leaf in schedule.tape) * 8

    def describe(self):
        return "in the interpreter"

    def plan(self, extent, threads=None):
        return extent

    def new_tape(self, plan):
        return torch.empty(plan.steps, plan.batch, self.tape_bytes // 8, dtype=torch.float64)

    def __call__(self, plan, tensors, numbers, tape):
        (steps, batch, lengths, reverse), loop = plan, self.schedule.loop
        if self.schedule.tape:
            parts = tape.split([leaf.size for leaf in self.schedule.tape], 2)
            tensors = {**tensors, **dict(zip(self.schedule.tape, parts, strict=True))}
        read = [value for value in loop.values() if value in tensors]
        carries = {carry: tensors[first_of(carry)] for carry in loop.carries}

        def at(leaf, time):
            is_of_frames = leaf.op == "tape" or ROLES[leaf.op].axes == 2
            return tensors[leaf][time] if is_of_frames else tensors[leaf]

        for time in range(steps)[:: -1 if reverse != self.schedule.backward else 1]:
            real = time < torch.tensor(lengths or [steps] * batch)
            given = carries | {leaf: at(leaf, time).to(leaf.dtype) for leaf in read}
            known = outside_values(loop.roots, given, numbers, batch, real.device)
            evaluate(loop.roots, known, batch)
            rows = {value: known[value].expand(batch, *value.shape) for value in loop.roots}
            for leaf, value in loop.results.items():
                own, new = at(leaf, time), where(real, rows[value], rows[value].new_zeros(()))
                new = (new.sum(0) if leaf.op == "weight_grad" else new).reshape(own.shape)
                own.copy_(own + new if leaf.op in ("row_grad", "weight_grad") else new)
            for leaf, (down, across, _), left, right in loop.outers:
                block = tensors[leaf].view(leaf.shape)[..., down.start : down.stop, :]
                products = rows[left][real].mT @ rows[right][real]
                block[..., across.start : across.stop] += products.sum(0)
            carries = {
                carry: where(real, rows[value], known[carry])
                for carry, value in loop.carries.items()
            }
        for carry, x in carries.items():
            tensors[last_of(carry)].copy_(x.reshape(tensors[last_of(carry)].shape))


class InterpretingBackend(Backend):
    @classmethod
    @cache
    def on(cls, device):
        return cls(device)

    def kernel(self, schedule):
        return InterpretingKernel(schedule)
