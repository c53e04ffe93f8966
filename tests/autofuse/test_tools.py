"""A fused model works with torch's compilers and exporters, with DDP and with Lightning."""

import copy

import lightning
import onnxruntime
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.utils.data import DataLoader

from tests.autofuse.models import Leaky, Outer, frames, fused_in, leaky
from tests.helpers import QUIET
from torchnerv import fuse

pytestmark = pytest.mark.filterwarnings("error::torchnerv.errors.FusionWarning")


class WithLayer(Outer):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 3)

    def forward(self, x):
        return self.layers(self.gru(x)[0])


def in_onnx(model, x, file):
    torch.onnx.export(model.eval(), (x,), file, input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(file)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@pytest.mark.parametrize(
    ("make", "tool"),
    [
        (Outer, lambda model, *_: torch.compile(model, backend="eager", fullgraph=True)),
        (WithLayer, lambda model, *_: torch.compile(model, backend="eager")),
        (WithLayer, lambda model, x, _: torch.export.export(model, (x,)).module()),
        (Outer, lambda model, x, _: torch.export.export(model, (x,), strict=True).module()),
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
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(fuse(copy.deepcopy(plain)))
        for model in (plain, parallel) * 2:
            model(x).sum().backward()
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (parallel, plain)))
    assert fused_in(parallel) == ["forward"]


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
