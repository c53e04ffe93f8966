"""Runs a program as it is written and through `fuse`, and compares all that either leaves."""

import ast
import collections
import contextlib
import io
import itertools
import random
import re
import sys
import traceback
import types
from functools import partial
from textwrap import dedent
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

import torchnerv
from tests.autofuse.cases import always_paying
from tests.autofuse.random_parts import PRELUDE
from tests.autofuse.random_programs import source_of
from tests.compiler.backends.interpreting import InterpretingBackend
from torchnerv._compat.tensors import version
from torchnerv.autofuse import pending
from torchnerv.autofuse.entries import entry_of
from torchnerv.autofuse.instances import fusions_in
from torchnerv.compiler.backends import registry
from torchnerv.loops.fusing import dispatch

# The steps and the batch of each call, and whether the program's `change` comes before it.
CALLS = (16, 2, False), (23, 2, False), (12, 2, False), (16, 2, True), (19, 4, False)
# torch raises it for some old views of a tensor that has gained a gradient, until one is looked at.
_QUIRK = "a leaf Variable that requires grad"
_FILES = itertools.count()


class DifferenceError(AssertionError):
    """The fused program differs from the original. `kind` says in what."""

    def __init__(self, kind, message):
        super().__init__(f"{kind}: {message}")
        self.kind = kind


def variables(names):
    """Those of the caller's variables that are bound. `_naming_variables` writes the call."""
    local = sys._getframe(1).f_locals
    return {name: pending.filled(local[name]) for name in names if name in local}


def _naming_variables(source):
    """Let `variables()` name all variables, and `variables("h")` some, where `fuse` can see it."""
    nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name))
    assigned = sorted({node.id for node in nodes if isinstance(node.ctx, ast.Store)})

    def call(match):
        names = re.findall(r"\w+", match[1]) or assigned
        return f"variables({names} or [{', '.join(names)}])"

    return re.sub(r"variables\((.*?)\)", call, source)


def arguments_for(steps, batch):
    x, more = torch.randn(steps, batch, 3), torch.randn(steps + 4, batch, 3)
    xb, z = torch.randn(batch, steps, 3), torch.randn(batch, 3)
    mask, words = torch.rand(steps, batch, 1) < 0.7, torch.randint(3, (steps, batch))
    return x.requires_grad_(), xb.requires_grad_(), more, z.requires_grad_(), mask, words


class Snapshot:
    """All that some objects hold, as `facts` by a path and a kind.

    An object that is met twice is described by its first path. Each element of a tensor is
    numbered by its address, in the order of first meeting, which shows what a write would change.
    """

    def __init__(self, roots):
        self.facts, self.tensors, self._paths, self._addresses = {}, {}, {}, {}
        for name, value in roots.items():
            self._visit(name, value)

    def _visit(self, path, value):
        self.facts[path, "type"] = type(value).__name__
        if value is None or isinstance(value, int | float | str | range | set | np.generic):
            self.facts[path, "value"] = value
            return
        if not isinstance(value, tuple):
            first = self.facts[path, "identity"] = self._paths.setdefault(id(value), (path, value))[
                0
            ]
            if first != path:
                return
        if isinstance(value, torch.Tensor):
            self._visit_tensor(path, value)
        for k, (key, member) in enumerate(_members(value)):
            self._visit(f"{path}.{key if isinstance(key, str | int) else k}", member)

    def _visit_tensor(self, path, tensor):
        self.tensors[path] = tensor
        self.facts[path, "value"] = tensor.detach().clone()
        self.facts[path, "requires_grad"] = tensor.requires_grad
        addresses = [tensor.data_ptr()]
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            addresses = [a + k * stride * tensor.itemsize for a in addresses for k in range(size)]
        known = self._addresses
        self.facts[path, "memory"] = {known.setdefault(address, path) for address in addresses}


def _members(value):
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | collections.deque):
        return enumerate(value)
    if isinstance(value, np.ndarray):
        return enumerate(value.tolist())
    if isinstance(value, enumerate | zip | types.GeneratorType | type(iter(()))):
        with contextlib.suppress(ValueError):
            return [("rest", list(itertools.islice(value, 50)))]
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return sorted(
            (name, cell.cell_contents) for name, cell in cells if "empty" not in str(cell)
        )
    if isinstance(value, nn.Module):
        own = {name: x for name, x in vars(value).items() if not name.startswith("_")}
        children = itertools.chain(value.named_children(), value.named_buffers(recurse=False))
        return sorted([*own.items(), *children, *value.named_parameters(recurse=False)])
    names = getattr(value, "__slots__", None) or getattr(value, "__dict__", ())
    return [(name, getattr(value, name, None)) for name in names if not name.startswith("_")]


def _gradients(tensors, leaves, **options):
    """The gradients of a fixed loss on some tensors, or the error of their backward pass."""
    weights = [torch.arange(k, k + y.numel()).view(y.shape).cos() for k, y in enumerate(tensors)]
    try:
        options |= {"retain_graph": True, "allow_unused": True}
        return torch.autograd.grad(tensors, leaves, weights, **options) if tensors else None
    except RuntimeError as error:
        return error


def _overwriting_noted(function, overwritten):
    """Wrap a function, to note each tensor that it saves for a backward pass and then writes to."""

    def noting(*arguments):
        saved = []

        def save(tensor):
            saved.append((tensor.detach(), version(tensor)))
            return saved[-1][0]

        try:
            with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
                return function(*arguments)
        finally:
            overwritten.extend(tensor for tensor, then in saved if version(tensor) != then)

    return noting


def _observed(function, model, namespace, arguments, seed):
    """The facts of one call."""
    random.seed(seed)
    np.random.seed(seed)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            raised, local = None, function(*arguments)
        except Exception as error:
            frames = traceback.walk_tb(error.__traceback__)
            lines = [line for f, line in frames if f.f_code.co_filename == namespace["__file__"]]
            raised, local = f"{error!r} at lines {[*dict.fromkeys(lines)]}", {}
            namespace["traceback"] = traceback.format_exc()
    roots = {"exception": raised, "printed": printed.getvalue()}
    roots |= {"generators": (random.random(), random.gauss(0, 1), np.random.rand())}
    roots |= {"arguments": arguments, "self": model}
    roots |= {name: namespace[name] for name in ("CALLS", "LAST", "LOG")}
    snapshot = Snapshot(roots | local)
    leaves = [x for x in (*arguments, *model.parameters()) if x.requires_grad and x.is_leaf]
    scored = [
        y for y in snapshot.tensors.values() if y.requires_grad and not isinstance(y, nn.Parameter)
    ]
    snapshot.facts["all", "gradient"] = _gradients(scored, leaves)
    # A loss on one tensor may get zeros for None, from a state that a kernel has reset.
    one = random.Random(seed).sample(scored, bool(scored))
    snapshot.facts["one", "gradient"] = _gradients(one, leaves, materialize_grads=True)
    return snapshot.facts


def _calls(path, source, dtype, calls, fuses):
    """Load the program, and give the facts of each call."""
    module = types.ModuleType(path.stem)
    namespace, code = vars(module), compile(source, path, "exec")
    namespace["__file__"] = str(path)
    sys.modules[path.stem] = module
    with _default_dtype(dtype):
        exec(code, namespace)
        torch.manual_seed(0)
        model = namespace.get("Model", namespace["Layers"])()
        target, facts, overwritten = namespace.get("run", model), [], []
        target = torchnerv.fuse(target) if fuses else target
        function = target if target is model else partial(target, model)
        function = function if fuses else _overwriting_noted(function, overwritten)
        for k, (steps, batch, changes) in enumerate(calls):
            torch.manual_seed(k)
            with torch.enable_grad():
                arguments = arguments_for(steps, batch)
                arguments = namespace["change"](model, *arguments) if changes else arguments
                facts.append(_observed(function, model, namespace, arguments, k))
            if overwritten:  # The original has no gradients, unless by luck.
                facts[-1] |= {(name, "gradient"): RuntimeError() for name in ("all", "one")}
            facts[-1]["", "traceback"] = namespace.pop("traceback", "")
    del sys.modules[path.stem]
    return facts, target


@contextlib.contextmanager
def _default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _agree(found, expected, limit):
    if isinstance(expected, RuntimeError):  # No gradient is wrong if the original has none.
        return True
    if type(found) is not type(expected):
        return False
    if isinstance(expected, tuple):
        return all(_agree(*pair, limit) for pair in zip(found, expected, strict=True))
    if isinstance(expected, float):
        found, expected = (torch.tensor(x, dtype=torch.float64) for x in (found, expected))
    if not isinstance(expected, torch.Tensor):
        return found == expected
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if not (expected.is_floating_point() and expected.numel()):
        return torch.equal(found, expected)
    scale = max(1.0, float(expected.nan_to_num(0, 0, 0).abs().max()))
    return torch.allclose(found, expected, rtol=0, atol=limit * scale, equal_nan=True)


def check_program(source, folder, dtypes=(torch.float64, torch.float32), calls=CALLS):
    """Raise `DifferenceError` unless `fuse` changes nothing, and return its loops' records."""
    path, source = folder / f"program{next(_FILES)}.py", f"{PRELUDE}\n{_naming_variables(source)}\n"
    path.write_text(source)
    for dtype in dtypes:
        originals, _ = _calls(path, source, dtype, calls, fuses=False)
        facts, fused = _calls(path, source, dtype, calls, fuses=True)
        limit = 1e-9 if dtype == torch.float64 else 1e-4
        for k, (found, expected) in enumerate(zip(facts, originals, strict=True)):
            trace, _ = found.pop(("", "traceback")), expected.pop(("", "traceback"))
            if any(_QUIRK in own for own in expected.values() if type(own) is str):
                break
            for key in found | expected:
                pair = found.get(key, "missing"), expected.get(key, "missing")
                if not _agree(*pair, limit):
                    where, kind = key
                    message = f"{where} in call {k} in {dtype} is\n{pair[0]}\nand not\n{pair[1]}"
                    if where == "exception":
                        raise DifferenceError(where, f"{message}\n{trace}")
                    raise DifferenceError(kind, message)
    (fusion,) = fusions_in(fused) if isinstance(fused, nn.Module) else [entry_of(fused).fusion]
    for record in fusion.loops.values():
        if "fails in a kernel" in record.cause:
            raise DifferenceError("crash", record.cause)
    return [*fusion.loops.values()]


def check_body(body, folder, change="", *options):
    """Check the body of a function that has the arguments of a random program, and `n`."""
    code = f"n = len(x)\n{dedent(body)}\nreturn variables()"
    return check_program(source_of(code, dedent(change)), folder, *options)


@contextlib.contextmanager
def fusing_everything(backend="interpreter"):
    """Within it, `"auto"` fuses each loop that it can, and takes that backend for its kernels."""
    with (
        always_paying(),
        patch.dict(registry.BACKENDS, interpreter=InterpretingBackend),
        patch.object(dispatch, "backend_for", lambda _, on: registry.backend_for(backend, on)),
    ):
        yield
