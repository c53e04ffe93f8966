"""The custom operators under torch's compiler, exporter and transforms."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jvp, vmap

from tests.rnn_case import Case, assert_same, reference_results, results
from torchnerv.nn import GRU, GRUCell, OneHot
from torchnerv.nn.recurrent.parameters import weights_of
from torchnerv.ops.rnn.cells import cell_name

MASKED = Case(steps=4, batch=2, inputs=2, hidden=3, bidirectional=True, lengths=True, resets=True)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def operator_arguments(case, device):
    layer, call = case.build(device=device)
    x = call["input"].nan_to_num().requires_grad_(not case.tokens)
    tensors = [x, call["hx"][0].requires_grad_(), *weights_of(layer)[0]]
    cell = cell_name(layer.mode, layer.reset_after)
    return *tensors, call.get("lengths"), call.get("resets"), case.bidirectional, cell


@pytest.mark.parametrize("save", [True, False])
@pytest.mark.parametrize(
    "case", [Case(), MASKED, Case(tokens=True, bias="input", reset_after=False)]
)
def test_opcheck_layer(target, case, save):
    arguments = *operator_arguments(target.served(case), target.device), save, target.backend
    if save and target.backend == "cpu":  # a tape has gaps, so two cannot be compared
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        torch.library.opcheck(torch.ops.torchnerv.rnn_layer, arguments, test_utils=checks)
    else:
        torch.library.opcheck(torch.ops.torchnerv.rnn_layer, arguments)


@pytest.mark.parametrize("wanted", [(True, True), (False, True), (True, False)])
def test_opcheck_backward(target, wanted):
    arguments = operator_arguments(target.served(MASKED), target.device)
    arguments = [a.detach() if torch.is_tensor(a) else a for a in arguments]
    output, h_n, saved = torch.ops.torchnerv.rnn_layer(*arguments, True, target.backend)
    needs = [wanted[0], True, *(wanted[1] and w is not None for w in arguments[2:7])]
    torch.library.opcheck(
        torch.ops.torchnerv.rnn_layer_backward,
        (output, h_n, saved.nan_to_num(), *arguments, needs, target.backend),
    )


def test_opcheck_checks():
    torch.library.opcheck(torch.ops.torchnerv.checked_ids, (torch.tensor([[0, 2]]), 3))
    torch.library.opcheck(torch.ops.torchnerv.checked_lengths, (torch.tensor([0, 3]), 3))


@pytest.mark.parametrize("position", range(6))
def test_the_operator_refuses_shapes_that_a_kernel_would_overrun(target, position):
    arguments = list(operator_arguments(target.served(Case()), target.device))
    arguments[position] = arguments[position][..., :-1]
    with pytest.raises(ValueError, match="expected"):
        torch.ops.torchnerv.rnn_layer(*arguments, True, target.backend)


class Sandwich(nn.Module):
    def __init__(self, target, **options):
        super().__init__()
        self.gru = Case(inputs=5, hidden=6, kind=target.kind, **options).layer(target.backend)
        self.before, self.after = nn.Linear(4, 5), nn.Linear(self.gru.proj_size or 6, 2)

    def forward(self, input, lengths, resets=None):
        output, h_n = self.gru(self.before(input), lengths=lengths, resets=resets)
        return self.after(output), h_n


def sandwich_call(steps, batch=3, device="cpu"):
    return {
        "input": torch.randn(steps, batch, 4, device=device),
        "lengths": torch.randint(steps + 1, [batch], device=device),
        "resets": torch.rand(steps, batch, device=device) < 0.2,
    }


def test_compiles_to_one_graph_whose_size_does_not_depend_on_the_length(target):
    model = Sandwich(target, layers=2, bias_gates="z").to(target.device)
    counter = CompileCounterWithBackend("aot_eager" if target.simulated else "inductor")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for steps in (5, 7, 12 if target.simulated else 200, 7):
        call = sandwich_call(steps, 3, target.device)
        assert_same(results(model, call, compiled), results(model, call), torch.float32)
    assert counter.frame_count == 2  # one for T=5, and one for any T
    assert all(len(graph.graph.nodes) < 100 for graph in counter.graphs)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_compiled_code_checks_ids_and_lengths(backend):
    gru = torch.compile(GRU(3, 2, backend=backend), fullgraph=True, backend="aot_eager")
    ids = torch.tensor([[0, 1], [2, 1]])
    assert gru(ids, lengths=torch.tensor([2, 1]))[0][1, 1].tolist() == [0, 0]
    with pytest.raises(IndexError, match="token id 3"):
        gru(ids + 1, lengths=torch.tensor([2, 1]))
    with pytest.raises(ValueError, match="length 3"):
        gru(ids, lengths=torch.tensor([3, 1]))


def test_changing_lists_of_lengths_do_not_keep_recompiling():
    gru, x = GRU(4, 6), torch.randn(20, 3, 4)
    compiled = torch.compile(gru, fullgraph=True, backend="aot_eager")
    for n in range(14):
        lengths = [n + 2, n, 20 - n]
        torch.testing.assert_close(compiled(x, lengths=lengths), gru(x, lengths=lengths))


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_trace_takes_other_lengths(target):
    gru = target.build(Case(bias="input"), torch.float32)[0]
    x = torch.randn(9, 3, 4, device=target.device)
    torch.testing.assert_close(torch.jit.trace(gru, x[:5])(x), gru(x))


def test_the_cell_and_one_hot_compile_and_export():
    model, ids = nn.Sequential(OneHot(5), GRUCell(5, 3, reset_after=False)), torch.tensor([4, 0])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(ids), model(ids))
    torch.testing.assert_close(
        torch.export.export(model, (ids,)).module()(ids - ids), model(0 * ids)
    )


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("traced_with_gradients", [False, True])
def test_an_exported_program_takes_other_sizes_and_trains(
    target, tmp_path, strict, traced_with_gradients
):
    model, (t, b) = Sandwich(target).to(target.device), torch.export.dims("t", "b")
    traced, call = (sandwich_call(*sizes, target.device) for sizes in [(5, 3), (11, 6)])
    axes = {name: {0: b} if name == "lengths" else {0: t, 1: b} for name in call}
    with torch.set_grad_enabled(traced_with_gradients):
        program = torch.export.export(model, (), traced, dynamic_shapes=axes, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    assert_same(results(loaded, call), results(model, call), torch.float32)


@pytest.mark.parametrize("tokens", [False, True])
def test_per_sample_gradients(tokens):
    gru, call = replace(MASKED, batch=5, tokens=tokens).build()

    def loss(parameters, x, length, resets):
        options = {"lengths": length, "resets": resets}
        return functional_call(gru, parameters, x, options)[0].square().sum()

    rows = call["input"].transpose(0, 1), call["lengths"], call["resets"].t()
    parameters = dict(gru.named_parameters())
    found = vmap(grad(loss), in_dims=(None, 0, 0, 0))(parameters, *rows)
    for b in range(5):
        gru.zero_grad()
        loss(parameters, *(values[b] for values in rows)).backward()
        assert_same(
            {name: gradients[b] for name, gradients in found.items()},
            {name: parameter.grad for name, parameter in parameters.items()},
        )


@pytest.mark.parametrize("steps", [1, 4])
def test_forward_mode(steps):
    gru, call = Case(steps=steps).build()
    x, direction = call["input"], torch.randn_like(call["input"])

    def f(x):
        return gru(x)[0]

    expected = (f(x + 1e-6 * direction) - f(x - 1e-6 * direction)) / 2e-6
    torch.testing.assert_close(jvp(f, (x,), (direction,))[1], expected)
    with torch.no_grad(), forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, direction))).tangent
    torch.testing.assert_close(tangent, expected)


@pytest.mark.parametrize("reset_after", [True, False])
def test_first_and_second_derivatives_by_finite_differences(target, reset_after):
    gru, call = target.build(replace(MASKED, reset_after=reset_after, bidirectional=False))
    names = [name for name, _ in gru.named_parameters()]
    options = {"lengths": [4, 3], "resets": call.get("resets")}

    def two_chunks(x, h, *weights):
        for _ in range(2):
            y, h = functional_call(gru, dict(zip(names, weights, strict=True)), (x, h), options)
        return y, h

    leaves = [call["input"].nan_to_num().requires_grad_(), call["hx"].requires_grad_()]
    leaves += gru.parameters()
    assert torch.autograd.gradcheck(
        two_chunks, leaves, fast_mode=True, check_batched_grad=target.backend != "cudnn"
    )
    assert torch.autograd.gradgradcheck(two_chunks, leaves, fast_mode=True)
    first, differentiable = (
        torch.autograd.grad(two_chunks(*leaves)[0].sum(), leaves, create_graph=create_graph)
        for create_graph in (False, True)
    )
    torch.testing.assert_close(differentiable, first)


def test_backward_twice_in_eval_mode_after_an_in_place_change_of_the_output(target):
    found = []
    for backend in (target.backend, "reference"):
        gru, call = Case(kind=target.kind).build(backend, device=target.device)
        output = gru.eval()(**call)[0]
        # cuDNN's backward pass reads the output, as in torch.nn.GRU.
        loss = (output.relu() if backend == "cudnn" else output.relu_()).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        found.append({name: parameter.grad for name, parameter in gru.named_parameters()})
    assert_same(*found)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(target, reentrant):
    gru, call = target.build(Case(bias_gates="z"))
    x = call["input"].requires_grad_()
    torch.utils.checkpoint.checkpoint(gru, x, use_reentrant=reentrant)[0].sum().backward()
    expected = torch.autograd.grad(gru(x)[0].sum(), [x, gru.weight_hh_l0])
    torch.testing.assert_close((x.grad, gru.weight_hh_l0.grad), expected)


@pytest.mark.parametrize("first_chunk", [1, 3])
def test_autocast_with_the_state_fed_back(target, first_chunk):
    gru, call = target.build(Case(steps=6, layers=2), torch.float32)
    expected = reference_results(gru, call)

    def two_chunks(input, hx):
        with torch.autocast(target.device, torch.bfloat16):
            first, h = gru(input[:first_chunk].bfloat16(), hx)
            second, h = gru(input[first_chunk:], h)
        return torch.cat([first, second]), h

    for gru.backend in (target.backend, "auto", "reference"):
        assert_same(results(gru, call, two_chunks), expected, torch.bfloat16)
