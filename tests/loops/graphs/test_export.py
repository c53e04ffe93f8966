"""`scan` under `torch.export` and in ONNX."""

import copy

import pytest
import torch
from torch import nn

from tests.loops.graphs.test_compile import Model, Whole, Writer, call_of, outcome
from tests.ops.rnn.test_onnx import exported, onnxruntime
from torchnerv import scan
from torchnerv.errors import FusionWarning, UserError
from torchnerv.serialization import export_onnx

FREE = torch.export.Dim.DYNAMIC
AXES = {"x": {0: FREE, 1: FREE}, "lengths": {0: FREE}, "resets": {0: FREE, 1: FREE}}
FRAMES = AXES["x"]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()


@pytest.mark.parametrize("strict", [False, True])
def test_export_has_a_free_time_axis(strict):
    model = Model(reverse=True).eval()
    model.step = lambda carry, x: (carry | {"h": (h := model.cell(x, carry["h"]))}, (h, None))
    module = torch.export.export(
        model, (), call_of(5, 3), dynamic_shapes=AXES, strict=strict
    ).module()
    for call in (call_of(2, 4), call_of(30, 2)):
        torch.testing.assert_close(
            outcome(module, module, call)[:4], outcome(model, model, call)[:4]
        )


@pytest.mark.parametrize("reverse", [False, True])
def test_onnx_has_a_free_time_axis(reverse):
    run = exported(model := Model(reverse=reverse), call_of(5, 3), AXES)
    for call in (call_of(1, 1), call_of(2, 4), call_of(600, 2)):
        torch.testing.assert_close(run(call), model(**call))


def test_onnx_keeps_large_integers_and_takes_a_loop_with_no_carry():
    class Sums(nn.Module):
        def forward(self, x):
            total, sums = scan(lambda c, x: (c + x, c + x), torch.zeros_like(x[:, 0]), x, dim=1)
            return total, sums, scan(lambda _, x: (None, x > 0), None, x)[1]

    run = exported(Sums(), {"x": torch.ones(3, 4, dtype=torch.long)}, {"x": {0: FREE, 1: FREE}})
    x = torch.randint(-(2**59), 2**59, (2, 7))
    torch.testing.assert_close(run({"x": x}), (x.sum(1), x.cumsum(1), x > 0), rtol=0, atol=0)


def test_a_step_with_side_effects_is_exported_unrolled():
    model, call = Model("python"), call_of(4, 5, masks=False)
    with pytest.warns(FusionWarning, match="unrolled"):
        module = torch.export.export(model, (), call).module()
    torch.testing.assert_close(module(**call), model(**call))
    model.options["until"] = lambda carry: carry["on"].all()
    with pytest.raises(UserError, match="until can be exported only as a loop"):
        torch.export.export(model, (), call)


def test_export_keeps_running_statistics():
    plain = copy.deepcopy(model := Model("buffers"))
    with torch.no_grad():
        module = torch.export.export(model, (), call_of(5, 3), dynamic_shapes=AXES).module()
        torch.testing.assert_close(module(**(call := call_of(9, 6))), plain(**call))
    torch.testing.assert_close(dict(module.named_buffers()), dict(plain.named_buffers()))


def test_export_ends_early_with_gradients():
    model = Writer(reverse=True)
    call = call_of(5, 2, masks=False)
    module = torch.export.export(model, (), call, dynamic_shapes={"x": FRAMES}).module()
    for call in (call_of(2, 4, masks=False), call_of(30, 2, masks=False)):
        torch.testing.assert_close(outcome(module, module, call), outcome(model, model, call))


def test_export_onnx_ends_early(tmp_path):
    class Outputs(Writer):
        def forward(self, x):
            return super().forward(x)[2]

    path, model, x = tmp_path / "writer.onnx", Outputs(dim=1), torch.randn(500, 2, 3)
    shapes = export_onnx(model, x[:20], path, axes={0: "time", 1: "batch"})
    assert shapes == {"inputs": ["time", "batch", 3]}
    (found,) = onnxruntime.InferenceSession(path).run(None, {"inputs": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x))
    assert found.shape[1] < 20


class Walk(nn.Module):
    """Only a loop that really ends gets through that length."""

    def __init__(self, draws):
        super().__init__()
        self.draws = draws

    def forward(self, x):
        def step(place, _):
            return (place := place + (torch.rand_like(place) if self.draws else 0.5)), place

        return scan(step, x, length=10**12, until=lambda place: place.min() >= 20)


@pytest.mark.parametrize("way", ["onnx", "onnx with draws", "strict with draws"])
def test_the_outputs_are_those_of_the_steps_that_have_run(way):
    model, call, axes = Walk("draws" in way), {"x": torch.zeros(3)}, {"x": {0: FREE}}
    if "onnx" in way:
        last, places = exported(model, call, axes)({"x": torch.arange(5.0)})
    else:
        program = torch.export.export(model, (), call, dynamic_shapes=axes, strict=True)
        last, places = program.module()(x=torch.arange(5.0))
    assert places[-2].min() < 20 <= last.min()
    assert places[-1].equal(last)
    moves = places.diff(dim=0, prepend=torch.arange(5.0)[None])
    assert 0 <= moves.min() <= moves.max() <= 1.001
    assert (moves.std() > 0.1) == model.draws


def test_onnx_takes_a_whole_step():
    run = exported(model := Whole(), call_of(5, 3, masks=False), {"x": FRAMES})
    torch.testing.assert_close(run(call := call_of(12, 2, masks=False)), model(**call))
