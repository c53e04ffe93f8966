"""`fuse` changes one instance, and nothing of it but its speed."""

import copy
import gc
import inspect
import io
import pickle
import pickletools
import weakref
from abc import ABC, ABCMeta
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Generic, TypeVar

import pytest
import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from tests.autofuse.models import Leaky, Outer, frames, fused_in, leaky
from torchnerv import fuse, fusion_report
from torchnerv.errors import UserError

pytestmark = pytest.mark.filterwarnings("error::torchnerv.errors.FusionWarning")


def assert_fuses(model, call=lambda model, x: model(x)):
    x = frames()
    expected = call(model, x)
    assert fuse(model) is model
    torch.testing.assert_close(call(model, x), expected)
    assert fused_in(model)


def test_only_that_instance_changes():
    model, other, seen = Outer(), Outer(), []
    model.layers[1].register_forward_hook(lambda *_: seen.append(1))

    def state():
        own = [{**vars(module)} for module in model.modules()]
        members = [{**vars(kind)} for kind in (Outer, Leaky, nn.Sequential, nn.Module)]
        signature = inspect.signature(model.forward), inspect.getargs(model.forward.__code__)
        return own, members, [*model.state_dict()], repr(model), signature

    before = state()
    assert_fuses(model)
    assert state() == before
    assert (len(seen), isinstance(model, Outer), type(other) is Outer) == (2, True, True)
    assert type(model.layers) is nn.Sequential


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Copied(Leaky):
    def __deepcopy__(self, memo):
        other = Copied()
        other.load_state_dict(self.state_dict())
        return other

    def __reduce__(self):
        return self.__class__, (), self.__dict__


def forward_of(self, x):
    return leaky(x, self.leak)


def with_own_forward():
    model = Leaky()
    model.forward = partial(forward_of, model)
    return model


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("make", [Outer, Copied, with_own_forward])
def test_a_copy_is_fused_and_has_its_own_weights(make, duplicate):
    model, plain, x = fuse(make()), make(), frames()
    model(x)
    other, report = duplicate(model), fusion_report(model)
    assert fused_in(other) == []
    other.load_state_dict(plain.state_dict())
    torch.testing.assert_close(other(x), plain(x))
    assert fused_in(other)
    assert fusion_report(model) == report
    assert not torch.allclose(model(x), plain(x))


def test_what_a_pickle_names():
    """These names are stored by users, and so must stay."""
    steps = pickletools.genops(pickle.dumps(fuse(with_own_forward()), 2))
    names = {name for step, name, _ in steps if step.name == "GLOBAL" and "torchnerv" in name}
    home = "torchnerv.autofuse.instances"
    assert names == {f"{home} {name}" for name in ("FusedClasses", "rebuild", "call_converted")}


@pytest.mark.parametrize("replicate", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_replica_uses_the_weights_that_it_is_given(replicate):
    model, x, leak = fuse(Leaky()), frames(), torch.rand(3)
    replica = replicate(model)
    vars(replica).update(leak=leak)
    torch.testing.assert_close(replica(x), leaky(x, leak))
    assert fused_in(replica) == ["forward"]


def test_a_fused_model_is_freed():
    model = fuse(Outer())
    model(frames()).sum().backward()
    own = model, type(model), type(model).__fused__.fusion, model.layers[1].leak
    references = [*map(weakref.ref, own)]
    del model, own
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


class Members(Leaky):
    def decode(self, x):
        return self.__private(x)

    def __private(self, x):
        return leaky(x, self.leak)

    @torch.no_grad()
    def guess(self, x):
        return leaky(x, self.leak)

    @staticmethod
    def static(x):
        return leaky(x, torch.ones(3))

    @classmethod
    def of_class(cls, x):
        return cls.static(x)

    @property
    def rest(self):
        return leaky(self.x, self.leak)

    @rest.setter
    def rest(self, x):
        self.x = x

    def through_property(self, x):
        self.rest = x
        return self.rest


@pytest.mark.parametrize("name", ["decode", "guess", "static", "of_class", "through_property"])
def test_every_method_of_a_submodule_is_reached(name):
    assert_fuses(nn.ModuleList([Members()]), lambda model, x: getattr(model[0], name)(x))


def test_modules_that_are_not_registered_or_come_later():
    class Hiding(nn.Module):
        def forward(self, x):
            return self.hidden[0](x)

    model = Hiding()
    model.hidden = [Leaky()]
    assert_fuses(model)
    assert type(model.hidden[0]) is Leaky


def test_a_forward_of_the_instance():
    model = Leaky()
    model.forward = own = MethodType(forward_of, model)
    assert_fuses(model)
    assert fused_in(model) == ["leaky"]
    assert fuse(model, "stepped").forward is own


def test_registries_and_metaclasses_do_not_see_it():
    seen = []

    class Meta(ABCMeta):
        def __new__(cls, name, *args, **options):
            seen.append(name)
            return super().__new__(cls, name, *args, **options)

    class Base(ABC, Leaky, Generic[TypeVar("T")], metaclass=Meta):
        __slots__ = ("slot",)

        def __init_subclass__(cls, key):
            seen.append(key)

    class Cell(Base, key="cell"):
        pass

    model = Cell()
    model.slot = 1
    assert_fuses(model)
    assert (seen, model.slot, isinstance(model, Base)) == (["Base", "Cell", "cell"], 1, True)
    assert not isinstance(Leaky(), Base)


def test_a_class_whose_modules_method_means_something_else():
    class Registry(Outer):
        def modules(self):
            return dict(self.named_children())

    assert_fuses(fuse(Registry()))


def test_a_dataclass():
    @dataclass(eq=False)
    class Described(Leaky):
        size: int

        def __post_init__(self):
            super().__init__()

    assert_fuses(Described(3))


def test_code_that_asks_for_the_type_gets_the_same_answers():
    class Asking(Leaky):
        calls = 0

        def forward(self, x):
            self.__class__.calls += 1
            kinds = type(self) is Asking, self.__class__ == Asking, {Asking: 1}[self.__class__]
            return super(self.__class__, self).forward(x) * sum(kinds)

    assert_fuses(model := Asking())
    assert (Asking.calls, type(type(model)()) is Asking) == (2, True)


def test_the_generated_class_passes_for_the_original():
    kind = type(fuse(nn.Linear(2, 3)))
    assert inspect.signature(kind) == inspect.signature(nn.Linear)
    assert pickle.loads(pickle.dumps(kind)) is nn.Linear
    assert isinstance(nn.Linear(1, 1), kind)
    assert [issubclass(own, kind) for own in (nn.LazyLinear, nn.Module)] == [True, False]


@pytest.mark.parametrize("make", [Leaky, with_own_forward])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_fused_cell_within_a_loop(make, hooked):
    class Stepping(nn.Sequential):
        def forward(self, x):
            h = x[0]
            for t in range(len(x)):
                h = self[0]((h + x[t])[None])
            return h

    model = Stepping(nn.Sequential(make()))
    if hooked:
        model[0][0].register_forward_hook(lambda _, args, output: -output)
    assert_fuses(model)


def test_a_method_that_is_replaced_on_the_class(monkeypatch):
    model = fuse(Leaky())
    model(frames())
    monkeypatch.setattr(Leaky, "forward", lambda self, x: x + 1)
    assert model(1) == 2


@pytest.mark.parametrize("before", [True, False])
def test_parametrizations(before):
    model, x = Leaky() if before else fuse(Leaky()), frames()
    expected = leaky(x, model.leak.tanh())
    parametrize.register_parametrization(model, "leak", nn.Tanh())
    other = copy.deepcopy(fuse(model) if before else model)
    torch.testing.assert_close([model(x), other(x)], [expected] * 2)
    parametrize.remove_parametrizations(model, "leak")
    torch.testing.assert_close(model(x), expected)
    assert fused_in(model) == ["forward"]


def test_a_lazy_module():
    class Lazy(LazyModuleMixin, Leaky):
        cls_to_become = Leaky

        def initialize_parameters(self, x):
            pass

    model = fuse(nn.Sequential(nn.LazyLinear(3), Lazy()))
    model(frames())
    assert [type(layer) for layer in model] == [nn.Linear, Leaky]
    assert fused_in(model[1]) == ["forward"]


def test_fusing_again():
    model, x = Outer(), frames()
    child = fuse(model.layers[1])
    kinds = [type(module) for module in fuse(model).modules()]
    model(x)
    assert all(map(lambda m, kind: type(m) is kind, fuse(model).modules(), kinds))
    assert fused_in(model) == fused_in(child) == ["forward"]
    assert fused_in(fuse(model, "fused")) == []
    assert fuse(model, "stepped") is model
    assert (type(model) is Outer, type(child) is Leaky) == (True, True)
    with pytest.raises(UserError, match="this Outer is not fused"):
        fusion_report(model)
