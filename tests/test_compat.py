"""Each private name of torch and Lightning still does its job, and only `_compat` uses any."""

import ast
import copy
import ctypes
import re
import sys
import tomllib
from collections import OrderedDict
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.ao.quantization import default_dynamic_qconfig
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import QUIET, ROOT, python
from torchnerv._compat.dynamo import loop_operator, shares_memory, traced_apart
from torchnerv._compat.modes import (
    ambient_modes,
    autocasting_anywhere,
    autograd_within_operator,
    backward_inputs,
    constant_when_compiled,
    counting_flops,
    in_backward,
    in_dispatch_mode,
    keeps_graph,
    products_may_use_tf32,
    saving_with_hooks,
    tracing_with_fakes,
    tracing_with_proxies,
    transforms_active,
    uncached_weights,
    unknown_numbers_allowed,
    without_modes,
)
from torchnerv._compat.modules import (
    HOOK_TABLES,
    MEMBER_TABLES,
    ExportedToScript,
    QConfigOf,
    convolve,
    convolves_as_torch,
    fusers,
    global_hooks,
    has_hooks,
    hook_tables,
    own_buffers,
    own_children,
    own_parameters,
    padding_sides,
    uncompiled,
)
from torchnerv._compat.recurrent import (
    FlatParameters,
    RecurrentBase,
    flatten_rnn_weights,
    name_weights,
    weight_names,
)
from torchnerv._compat.tensors import (
    EXTENSION_FILE,
    assert_on_device,
    base_of,
    for_each,
    has_gradient_hooks,
    has_sizes_from_values,
    has_storage,
    is_composite,
    is_python_node,
    no_longer_a_view,
    node_outputs,
    pytree,
    set_gradient_hooks,
    tensor_guard,
    version,
    written_arguments,
)
from torchnerv._compat.trainer import (
    BeforeTransfer,
    attached_trainer,
    set_logger_step,
    skip_sigterm_broadcast,
    training_fetcher,
    validates_next,
)

aten = torch.ops.aten


def nodes(kind):
    for file in (ROOT / "torchnerv").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, kind):
                yield file, node


def imports():
    for file, node in nodes(ast.Import | ast.ImportFrom):
        for alias in node.names:
            yield file, ".".join(filter(None, [getattr(node, "module", ""), alias.name]))


def test_no_other_module_uses_a_private_name():
    found = {
        f"{file.name}: {path}"
        for file, path in imports()
        if file.parent.name != "_compat" and re.match(r"(torch|lightning)\b.*\._", path)
    }
    attributes = [(f, node) for f, node in nodes(ast.Attribute) if f.parent.name != "_compat"]
    own = {"_replace", "_make", "_asdict", "_fields", "_field_defaults"}  # of named tuples
    own |= {node.attr for _, node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.name for f, node in nodes(ast.FunctionDef) if f.parent.name != "_compat"}
    own |= {node.id for _, node in nodes(ast.Name) if isinstance(node.ctx, ast.Store)}
    for file, node in attributes:
        if re.match("_[a-zA-Z]", node.attr) and node.attr not in own:
            found.add(f"{file.name}: {node.attr}")
    assert not found


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = project["dependencies"] + [x for k in extras.keys() - {"dev"} for x in extras[k]]
    declared = {re.match(r"[\w-]+", entry)[0].lower() for entry in listed}
    declared |= {"torchnerv", "triton"}  # which comes with torch's CUDA builds
    owners = packages_distributions()
    for file, path in imports():
        assert not path.startswith("unittest"), file
        if (top := path.split(".")[0]) not in sys.stdlib_module_names:
            names = {name.lower().replace("_", "-") for name in owners.get(top, [top])}
            assert names & declared, f"{file} imports {top}"


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_the_ambient_modes(mode):
    before = ambient_modes()
    with mode():
        assert ambient_modes() != before
        assert autocasting_anywhere() == torch.is_autocast_enabled("cpu")
    assert ambient_modes() == before


def test_a_guard_on_tensors_with_a_free_axis():
    is_alike = tensor_guard([x := torch.zeros(2, 5, 3), x], [1, None])
    assert is_alike(torch.zeros(2, 9, 3), x)
    assert not is_alike(torch.zeros(4, 5, 3), x)
    assert not is_alike(x, torch.zeros(2, 9, 3))


def test_whether_sizes_come_from_values():
    aten, x = torch.ops.aten, torch.ones(3)
    assert has_sizes_from_values(aten.nonzero.default, (x,))
    assert has_sizes_from_values(aten.index.Tensor, (x, [x.bool()]))
    assert not has_sizes_from_values(aten.index.Tensor, (x, [x.long()]))


def test_whether_a_backward_pass_keeps_its_graph():
    seen, x = [], torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.append(keeps_graph()))
    for retain_graph in (True, False):
        x.backward(retain_graph=retain_graph)
    assert seen == [True, False]


def test_modes():
    seen, x = [], torch.ones(1, requires_grad=True)

    def look(x):
        modes = transforms_active, tracing_with_proxies, in_backward
        seen.append([mode() for mode in modes])
        return x

    look(x)
    torch.vmap(look)(x)
    with forward_ad.dual_level():
        look(x)
    make_fx(look)(x)
    x.register_hook(look)
    x.backward()
    assert seen == [[0, 0, 0], [1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32(allowed):
    torch.backends.cudnn.allow_tf32 = allowed
    torch.backends.cuda.matmul.allow_tf32 = not allowed
    assert products_may_use_tf32() != allowed


def test_a_constant_is_not_traced():
    @constant_when_compiled
    def number():
        return len(Path.cwd().name) * 0 + 2  # a compiler cannot follow the call of the system

    assert (
        torch.compile(lambda x: x * number(), backend="eager", fullgraph=True)(torch.ones(())) == 2
    )


def test_uncached_weights():
    layer = parametrize.register_parametrization(nn.Linear(2, 2), "weight", nn.Tanh())
    with parametrize.cached():
        with uncached_weights():
            assert layer.weight is not layer.weight
        assert layer.weight is layer.weight


def test_autograd_within_an_operator():
    with torch._C._AutoDispatchBelowADInplaceOrView():
        x = torch.ones(1, requires_grad=True)
        assert not (2 * x).requires_grad
        with autograd_within_operator():
            assert (2 * x).requires_grad


def test_a_dispatch_mode_does_not_import_the_compiler():
    python(
        "-c",
        "import sys, torch; from torchnerv._compat.modes import DispatchMode\n"
        "class Seven(DispatchMode):\n"
        "    def __torch_dispatch__(self, *_): return 7.0\n"
        "x = torch.ones(1)\n"
        "with Seven(): assert x.item() == 7\n"
        "assert 'torch._dynamo' not in sys.modules",
    )


def test_the_inputs_of_a_running_backward_pass():
    x, found = torch.zeros((), requires_grad=True), []
    (y := x * 2).register_hook(lambda _: found.extend(backward_inputs()))
    torch.autograd.grad(y, [x])
    assert [[*map(id, inputs)] for inputs in found] == [[id(x)]]
    assert not backward_inputs()


def test_tensors():
    x = torch.zeros(2, requires_grad=True)
    assert not has_gradient_hooks(x)
    x.register_hook(print)
    assert has_gradient_hooks(x)
    set_gradient_hooks(x, hooks := OrderedDict())
    x.register_hook(print)
    assert [*hooks.values()] == [print]
    y = torch.zeros(2)
    assert version(y) < version(y.add_(1))
    assert base_of(y[:1]) is y
    assert base_of(y) is None
    assert shares_memory(y[:1])
    assert not shares_memory(y)
    assert has_storage(y)
    assert not torch.vmap(lambda row: row + has_storage(row))(torch.zeros(2)).any()
    with pytest.raises(RuntimeError, match="untrue"):
        assert_on_device(torch.tensor(False), "untrue")
    assert ctypes.CDLL(EXTENSION_FILE).PyInit__C
    assert pytree.tree_leaves({"a": [1, (2,)]}) == [1, 2]


def test_operators():
    assert written_arguments(aten.add_.Tensor) == [(0, "self")]
    assert written_arguments(aten.add.Tensor) == written_arguments(len) == []
    assert is_composite(aten.linear.default)
    assert not is_composite(aten.mm.default)
    assert not is_composite(aten.size.default)


def test_autograds_nodes_and_hooks():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1, None, x + 2

    x = torch.ones(1, requires_grad=True)
    assert is_python_node(node := Twice.apply(x)[0].grad_fn)
    assert not is_python_node((x + 1).grad_fn)
    assert node_outputs(node) == 3
    with torch.autograd.graph.save_on_cpu():
        assert saving_with_hooks()
    assert not saving_with_hooks()


def test_a_view_that_may_be_detached_in_place():
    base = torch.ones(2, 3, requires_grad=True) * 2
    row = no_longer_a_view(base[1])
    assert (row.requires_grad, row.data_ptr()) == (True, base[1].data_ptr())
    assert not row.detach_().requires_grad


def test_a_modules_tables():
    assert {*HOOK_TABLES, *MEMBER_TABLES} <= vars(torch.nn.Module()).keys()
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert global_hooks() == [print]


def test_the_compilers_modes():
    seen = []

    def note(x):
        seen.append(tracing_with_fakes())
        with without_modes([]):
            seen.append(tracing_with_fakes())
        with unknown_numbers_allowed([x]):
            x.sum().item()
        seen.append(x.fake_mode.shape_env.pending_fresh_unbacked_symbols[:])
        return x

    torch.fx.experimental.proxy_tensor.make_fx(note, tracing_mode="symbolic")(torch.ones(3))
    assert seen == [True, False, []]


def test_higher_order_operators():
    def negated(graph):
        assert isinstance(graph, torch.fx.GraphModule)
        return lambda x: [-y for y in graph(x)]

    apart = torch.compile(lambda x: traced_apart(negated, lambda x: x + 1, x), backend="eager")
    assert apart(torch.ones(1)) == -2
    total, sums = loop_operator(lambda c, x: (c + x, c + x), torch.zeros(()), torch.ones(3))
    assert (total, sums.tolist()) == (3, [1, 2, 3])


def test_cudnns_layout_takes_our_arguments():
    with pytest.raises(NotImplementedError, match=r"_cudnn_rnn_flatten_weight.*CPU"):
        flatten_rnn_weights([torch.zeros(3, 1)] * 2 + [torch.zeros(3)] * 2, "GRU", 1, False)


@pytest.mark.parametrize("hook", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks(hook, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    tables = hook_tables([layer := nn.Tanh()])
    for owner, prefix in ((layer, "register"), (nn.modules.module, "register_module")):
        assert not has_hooks(layer)
        assert not any(tables)
        with getattr(owner, f"{prefix}_{hook}_hook")(print):
            assert has_hooks(layer)
            assert any(tables)


def test_modules():
    norm = nn.BatchNorm1d(2)
    assert list(own_parameters(norm)) == ["weight", "bias"]
    assert "running_mean" in own_buffers(norm)
    assert own_children(nn.Sequential(norm, norm)) == {"0": norm, "1": norm}
    assert uncompiled(torch.compile(norm)) is uncompiled(norm) is norm


def test_many_tensors_at_once():
    for_each("add_", tensors := [torch.ones(1), torch.ones(2)], [torch.ones(())] * 2)
    for_each("zero_", [])
    assert torch.cat(tensors).tolist() == [2, 2, 2]


def test_an_export_that_tracing_does_not_see():
    class Own(nn.Tanh):
        @ExportedToScript
        def twice(self, x):
            return 2 * x

    with pytest.warns((DeprecationWarning, FutureWarning), match="jit"):
        scripted, traced = torch.jit.script(Own()), torch.jit.trace(Own(), torch.ones(1))
    assert (hasattr(scripted, "twice"), hasattr(traced, "twice")) == (True, False)


def test_a_count_of_flops():
    assert (in_dispatch_mode(), counting_flops()) == (False, False)
    with FlopCounterMode(display=False):
        assert (in_dispatch_mode(), counting_flops()) == (True, True)


def test_a_guard_of_tensors():
    is_alike = tensor_guard([x := torch.zeros(2, 2)])
    assert is_alike(torch.ones(2, 2))
    others = x.t(), x[:1], x.double(), x.to("meta"), nn.Parameter(x), torch._neg_view(x)
    assert not any(map(is_alike, others))
    with torch.autocast("cpu"):
        assert not is_alike(x)
    with pytest.raises(TypeError):
        is_alike(x, x)


def test_a_recurrent_layers_weights():
    layer = nn.GRU(1, 1, 2)
    kept = {k: vars(layer).pop(k) for k in [*vars(layer)] if re.match("_(all|flat)_weight", k)}
    name_weights(layer, kept["_all_weights"])
    assert {key: vars(layer)[key] for key in kept} == kept
    assert weight_names(layer)[1][0] == "weight_ih_l1"
    layer = RecurrentBase("GRU", 1, 1)
    own_parameters(layer)["weight_ih_l0"] = new = nn.Parameter(torch.ones(3, 1))
    assert layer.listed_weights()[0] is new


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_quantisations_tables():
    model = nn.Sequential(type("Own", (nn.Module,), {"qconfig": QConfigOf(nn.GRU)})())
    assert not hasattr(model[0], "qconfig")
    torch.ao.quantization.propagate_qconfig_(model, {nn.GRU: default_dynamic_qconfig})
    assert model[0].qconfig is not None
    assert (nn.Conv2d, nn.BatchNorm2d) in fusers()


def test_convolutions():
    layer, x = nn.Conv2d(1, 1, (3, 2), padding="same"), torch.randn(1, 1, 4, 4)
    assert torch.equal(convolve(layer, x, layer.weight, layer.bias), layer(x))
    assert list(padding_sides(layer)) == [0, 1, 1, 1]
    assert convolves_as_torch(layer)
    assert not convolves_as_torch(type("Own", (nn.Conv2d,), {"_conv_forward": 1})(1, 1, 1))


def test_parameters_are_flattened_when_they_move():
    class Counted(FlatParameters):
        calls = 0

        def flatten_parameters(self):
            self.calls += 1

    module = Counted().double()
    module.load_state_dict({})
    module.load_state_dict({}, assign=True)
    assert copy.deepcopy(module).calls == 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("skipped", [False, True])
def test_the_broadcast_of_sigterm(monkeypatch, skipped):
    sent = []

    class TwoRanks(Callback):
        def on_train_start(self, *_):
            monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
            monkeypatch.setattr(torch.distributed, "broadcast", lambda *_, **__: sent.append(1))
            monkeypatch.setattr(Trainer, "world_size", 2)

        def on_train_batch_start(self, *_):
            monkeypatch.undo()

    trainer = Trainer(max_steps=1, callbacks=[TwoRanks()], **QUIET)
    if skipped:
        skip_sigterm_broadcast(trainer)
    trainer.fit(BoringModel())
    assert len(sent) == (not skipped)


@pytest.mark.filterwarnings("ignore")
def test_a_look_before_the_transfer():
    class Zeroed(BeforeTransfer, BoringModel):
        def before_transfer(self, batch, device):
            return torch.zeros_like(batch, device=device)

    model = Zeroed()
    (outputs,) = Trainer(limit_predict_batches=1, **QUIET).predict(model)
    assert torch.equal(outputs[0], model.layer.bias)


@pytest.mark.filterwarnings("ignore")
def test_lightnings_loops(tmp_path):
    seen = []

    class Look(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            assert attached_trainer(module) is trainer
            fetcher = training_fetcher(trainer)
            seen.append((fetcher.fetched, fetcher.length, validates_next(trainer)))
            set_logger_step(trainer, 70)
            module.log("seen", 1.0)

    model = BoringModel()
    assert attached_trainer(model) is None
    options = QUIET | {"logger": CSVLogger(tmp_path), "log_every_n_steps": 1}
    Trainer(max_steps=2, val_check_interval=2, callbacks=[Look()], **options).fit(model)
    assert seen == [(1, 64, False), (2, 64, True)]
    assert "70" in next(tmp_path.rglob("metrics.csv")).read_text()
