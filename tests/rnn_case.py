"""The comparison with the float64 reference that every backend of a recurrent layer gets."""

import copy
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from tests.helpers import threads
from torchnerv.nn import GRU, LSTM, RNN

# The largest error allowed, as a share of the largest expected value (or of 1, if that is more).
# For half precision, that is eight roundings.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}


KINDS = ("GRU", "LSTM", "projected LSTM", "tanh RNN", "relu RNN")


def with_one_state(forward, width, input, hx=None, **masks):
    """Calls an LSTM with its h and c side by side, so that one test serves all layers."""
    if hx is not None:
        hx = hx[..., :width].contiguous(), hx[..., width:].contiguous()
    output, state = forward(input, hx, **masks)
    return output, torch.cat(state, -1)


class JoinedLSTM(LSTM):
    def forward(self, input, hx=None, lengths=None, resets=None):
        masks = {"lengths": lengths, "resets": resets}
        return with_one_state(
            super().forward, self.proj_size or self.hidden_size, input, hx, **masks
        )

    def explain(self, input, hx=None, **masks):
        return super().explain(input, **masks)


@dataclass(frozen=True)
class Case:
    steps: int = 5
    batch: int = 3
    inputs: int = 4
    hidden: int = 7
    layers: int = 1
    bidirectional: bool = False
    bias: bool | str = True
    bias_gates: str = "rzn"
    reset_after: bool = True
    batch_first: bool = False
    tokens: bool = False
    lengths: bool = False
    resets: bool = False
    seed: int = 0
    kind: str = "GRU"

    def layer(self, backend):
        options = {"bias": self.bias, "batch_first": self.batch_first, "backend": backend}
        options |= {"bidirectional": self.bidirectional, "num_layers": self.layers}
        if self.kind == "GRU":
            own = {"bias_gates": self.bias_gates, "reset_after": self.reset_after}
            return GRU(self.inputs, self.hidden, **own, **options)
        if self.kind.endswith("RNN"):
            return RNN(self.inputs, self.hidden, nonlinearity=self.kind[:4], **options)
        projection = self.hidden * 2 // 3 * (self.kind != "LSTM")
        return JoinedLSTM(self.inputs, self.hidden, proj_size=projection, **options)

    def build(self, backend="auto", dtype=torch.float64, device="cpu"):
        """A module and the keyword arguments of a call. Padding holds what must never be read."""
        torch.manual_seed(self.seed)
        gru = self.layer(backend)
        width = self.hidden + (gru.proj_size or self.hidden) * ("LSTM" in self.kind)
        frames = (self.steps, self.batch)
        x = torch.randint(self.inputs, frames) if self.tokens else torch.randn(*frames, self.inputs)
        hx = torch.randn(self.layers * (1 + self.bidirectional), self.batch, width)
        call = {"input": x, "hx": hx}
        if self.lengths:
            call["lengths"] = torch.randint(self.steps + 1, [self.batch])
            x[torch.arange(self.steps)[:, None] >= call["lengths"]] = (
                -100 if self.tokens else torch.nan
            )
        if self.resets:
            call["resets"] = torch.rand(frames) < 0.25
        for name in ("input", "resets"):
            if self.batch_first and name in call:
                call[name] = call[name].transpose(0, 1).contiguous()
        return gru.to(device, dtype), converted(call, dtype, device)

    def check(self, backend, dtype=torch.float64, device="cpu"):
        check_against_reference(*self.build(backend, dtype, device))


def cases(max_steps=9, max_batch=20, max_size=70, **fixed):
    drawn = {
        "steps": st.integers(0, max_steps),
        "batch": st.integers(0, max_batch),
        "inputs": st.integers(1, max_size),
        "hidden": st.integers(1, max_size),
        "layers": st.integers(1, 2),
        "bias": st.sampled_from([True, "input", False]),
        "bias_gates": st.sampled_from(["rzn", "r", "z", "n", "rz", "nz", "rn", ""]),
        "seed": st.integers(0, 1000),
        "kind": st.sampled_from(("GRU", *KINDS)),
    }
    flags = ("bidirectional", "reset_after", "batch_first", "tokens", "lengths", "resets")
    drawn |= {flag: st.booleans() for flag in flags}
    return st.builds(Case, **drawn | {name: st.just(value) for name, value in fixed.items()})


def converted(call, dtype, device):
    return {
        name: value.to(device, dtype if value.is_floating_point() else None)
        for name, value in call.items()
    }


def results(module, call, run=None):
    """The output, the state, and every gradient under fixed random cotangents."""
    call = {name: v.detach().requires_grad_(v.is_floating_point()) for name, v in call.items()}
    output, h_n = (module if run is None else run)(**call)
    generator = torch.Generator().manual_seed(1)
    # Multiples of 1/8, which every dtype holds exactly.
    loss = sum(
        (y * torch.randint(-8, 9, y.shape, generator=generator).to(y) / 8).sum()
        for y in (output, h_n)
    )
    wanted = {name: v for name, v in call.items() if v.requires_grad}
    wanted |= {name: p for name, p in module.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(loss, list(wanted.values()), materialize_grads=True)
    return {"output": output, "h_n": h_n} | {
        f"gradient of {name}": gradient for name, gradient in zip(wanted, gradients, strict=True)
    }


def assert_same(actual, expected, dtype=torch.float64):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        scale = max(1, float(value.detach().abs().max())) if value.numel() else 1
        torch.testing.assert_close(
            actual[name].cpu().double(),
            value.cpu().double(),
            atol=TOLERANCE[dtype] * scale,
            rtol=0,
            msg=lambda message, name=name: f"{name}: {message}",
        )


def reference_results(gru, call):
    reference = copy.deepcopy(gru).to("cpu", torch.float64)
    reference.backend = "reference"
    with threads(1):  # its many small operations would keep a team waiting
        return results(reference, converted(call, torch.float64, "cpu"))


def check_against_reference(gru, call):
    dtype, expected = gru.weight_hh_l0.dtype, reference_results(gru, call)
    actual = results(gru, call)
    assert {value.dtype for value in actual.values()} == {dtype}
    assert_same(actual, expected, dtype)
    with torch.no_grad():  # saves nothing for backward, and may take another path
        inferred = dict(zip(("output", "h_n"), gru(**call), strict=True))
    assert_same(inferred, {name: expected[name] for name in inferred}, dtype)
