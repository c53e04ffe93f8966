"""A fused model works with torch's compilers and exporters, with DDP and with Lightning."""

import bdb
import copy
import sys
import warnings
from concurrent.futures import Future
from unittest.mock import Mock

import lightning
import onnxruntime
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.autofuse.models import STEPS, Leaky, Outer, frames, fused_in, leaky
from tests.helpers import QUIET
from torchnerv import fuse, fusion_report, scan
from torchnerv.autofuse.trial.trial import Trial
from torchnerv.errors import FusionWarning

pytestmark = pytest.mark.filterwarnings("error::torchnerv.errors.FusionWarning")


class WithLayer(Outer):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 3)

    def forward(self, x):
        return self.layers(self.gru(x)[0])


class Asking(Outer):
    @torch.no_grad()
    def forward(self, x):
        for layer in self.layers:
            x = -layer(x) if type(layer) is Leaky and type(x) is not list else layer(x)
        return x


def in_onnx(model, x, file):
    torch.onnx.export(model.eval(), (x,), file, input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(file)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@pytest.mark.parametrize(
    ("make", "tool"),
    [
        (Asking, lambda model, *_: torch.compile(model, backend="eager", fullgraph=True)),
        (WithLayer, lambda model, *_: torch.compile(model, backend="eager")),
        (WithLayer, lambda model, x, _: torch.export.export(model, (x,)).module()),
        (Asking, lambda model, x, _: torch.export.export(model, (x,), strict=True).module()),
        (WithLayer, lambda model, x, _: torch.jit.trace(model, x)),
        (WithLayer, lambda model, *_: torch.jit.script(model)),
        (WithLayer, in_onnx),
    ],
    ids=["one graph", "compile", "export", "strict", "trace", "script", "onnx"],
)
def test_a_tool_gets_the_code_as_it_is_written(make, tool, tmp_path):
    plain, x = make(), torch.randn(3, 2, 3)
    model = fuse(copy.deepcopy(plain))
    modules = [*model.modules()]
    captured = tool(model, torch.randn_like(x), tmp_path / "model.onnx")
    torch.testing.assert_close(captured(x), plain(x))
    assert (fused_in(model), [*model.modules()]) == ([], modules)
    torch.testing.assert_close(model(x := frames()), plain(x))
    assert fused_in(model) == ["forward"]


def test_fx():
    class Unrolled(nn.Module):
        def forward(self, x, *, scale=2):
            for _ in range(3):
                x = x.tanh() * scale
            return x

    x = frames()
    for make in (Unrolled, lambda: nn.Sequential(Unrolled())):
        torch.testing.assert_close(torch.fx.symbolic_trace(fuse(make()))(x), make()(x))


@pytest.mark.parametrize(
    "tool", [torch.jit.script, lambda f: torch.compile(f, backend="eager", fullgraph=True)]
)
def test_a_fused_function_under_a_compiler(tool):
    x, leak = torch.randn(3, 2, 3), torch.rand(3)
    torch.testing.assert_close(tool(fuse(leaky))(x, leak), leaky(x, leak))


def test_ddp(tmp_path):
    plain, x = Outer(), frames()
    model = fuse(copy.deepcopy(plain))
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            plain(x).sum().backward()
            parallel(x).sum().backward()
        del parallel  # as the group's last holder, it can deadlock with gloo's thread over the GIL
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
    assert fused_in(model) == ["forward"]


class Lit(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.cell = Leaky()

    def training_step(self, batch):
        self.log("loss", loss := self.cell(batch).sum())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def test_lightning(tmp_path):
    plain, batches = Lit(0.1), DataLoader([frames(), frames()], batch_size=None)
    model = fuse(copy.deepcopy(plain))
    for task in (plain, model):
        (trainer := lightning.Trainer(max_epochs=1, **QUIET)).fit(task, batches)
    trainer.save_checkpoint(tmp_path / "lit.ckpt")
    loaded = Lit.load_from_checkpoint(tmp_path / "lit.ckpt")
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict())
    assert fused_in(model) == ["forward"]
    hooks = "training_step", "validation_step", "forward"
    assert [is_overridden(hook, model) for hook in hooks] == [True, False, False]


def test_a_breakpoint_stops_at_every_step():
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_lineno == line:
                stops.append(frame.f_locals["t"])
            self.set_continue()

    function, x, stops = fuse(leaky), frames(), []
    function(x, x[0])
    debugger, line = Debugger(), leaky.__code__.co_firstlineno + 3
    debugger.set_break(leaky.__code__.co_filename, line)
    try:
        debugger.runcall(function, x, x[0])
    finally:
        debugger.clear_all_breaks()
    assert (stops, fused_in(function)) == ([*range(len(x))], [])
    function(x, x[0])
    assert fused_in(function) == ["leaky"]


@pytest.mark.parametrize(("debugger", "fused"), [(None, ["leaky"]), (object(), [])])
def test_pydevd_counts_only_if_it_is_attached(debugger, fused, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydevd", Mock(get_global_debugger=lambda: debugger))
    with warnings.catch_warnings(action="ignore"):
        (function := fuse(leaky))(frames(), torch.ones(3))
    assert fused_in(function) == fused


def test_a_loop_over_layers_is_tried_once_though_it_draws(monkeypatch):
    layers, trials, run = nn.ModuleList(nn.Dropout() for _ in range(12)), [], Trial.run
    monkeypatch.setattr(Trial, "run", lambda *args: trials.append(1) or run(*args))

    @fuse
    def model(x):
        for k in range(len(layers)):
            x = layers[k](x)
        return x

    with pytest.warns(FusionWarning):
        model(frames())
    first = len(trials)
    model(frames())
    assert len(trials) == first > 0
    assert "it goes over layers" in fusion_report(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    class Checkpointed(Outer):
        def forward(self, x):
            return checkpoint(self.layers, x, use_reentrant=reentrant)

    plain, x = Checkpointed(), frames().requires_grad_()
    model = fuse(copy.deepcopy(plain))
    for own in (plain, model) * 2:
        own(x).sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
    assert fused_in(model) == ["forward"]


class Filter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.clone()
        for t in range(1, len(x)):
            y[t] += 0.5 * y[t - 1]
        return y

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        for t in reversed(range(len(grad) - 1)):
            grad[t] += 0.5 * grad[t + 1]
        return grad


@torch.library.custom_op("torchnerv_tests::filter", mutates_args=())
def filter_operator(x: torch.Tensor) -> torch.Tensor:
    return Filter.forward(None, x)


filter_operator.register_autograd(Filter.backward)


@pytest.mark.parametrize("operator", [Filter.apply, filter_operator])
def test_both_loops_of_a_custom_operator_fuse(operator):
    function, x = fuse(lambda x: operator(x).sin().sum()), frames().requires_grad_()
    grads = [torch.autograd.grad(own(x), x) for own in (function, function.__wrapped__)]
    torch.testing.assert_close(*grads)
    assert fused_in(function) == ["forward", "backward"]


def test_torch_func():
    plain, x = Leaky(), torch.stack([frames(), frames()])

    def gradients(model):
        def loss(leak, x):
            return torch.func.functional_call(model, {"leak": leak}, x).sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(-plain.leak, x[:, :16])

    model = fuse(Leaky())
    model(x[0])
    torch.testing.assert_close(gradients(model), gradients(plain))


def test_scan_takes_a_fused_cell():
    class Cell(Leaky):
        def forward(self, h, x):
            return torch.tanh(self.leak * h + x), None

    cell, x = fuse(nn.Sequential(Cell()))[0], frames()
    torch.testing.assert_close(scan(cell, x[0], x, backend="fused")[0], leaky(x, cell.leak))


def test_a_trial_keeps_away_from_what_other_threads_change():
    """Undoing it would otherwise make a future that has finished meanwhile pending for ever."""
    futures = [Future() for _ in range(STEPS)]

    @fuse
    def total(x):
        for t, future in enumerate(futures):
            x[0] += x[t] * (future is not None)

    with pytest.warns(FusionWarning):
        total(frames())
    assert "it uses a Future, whose state changes unseen" in fusion_report(total)
