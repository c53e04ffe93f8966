"""The lowered form as text, one value to a line."""

from itertools import count

from torchnerv.compiler.ir.loop import SUMS, Loop
from torchnerv.compiler.ir.values import Block, Gradient, Value, ancestors


def type_of(value: Value) -> str:
    """Return text such as `float32[B,64]`."""
    sizes = [*map(str, value.shape)]
    if value.batched:
        sizes[:1] = ["B" if sizes[:1] in ([], ["1"]) else f"B*{sizes[0]}"]
    return f"{str(value.dtype).removeprefix('torch.')}[{','.join(sizes)}]"


def _block(block: Block) -> str:
    spans = ", ".join(f"{span.start}:{span.stop}" for span in block[:2])
    return f"[{spans}].T" if block.transposed else f"[{spans}]"


def _call(value: Value, names: dict[Value, str]) -> str:
    args, attr = [names[arg] for arg in value.args], value.attr
    if value.op == "matmul":
        return f"matmul({args[0]}, {args[1]}{_block(attr)})"
    if value.op == "slice":
        size = value.shape[attr[0]] if attr[0] < len(value.shape) else 0  # the verifier says so
        args += [f"axis={attr[0]}", f"{attr[1]}:{attr[1] + size}"]
    elif value.op == "argsort":
        args += [f"axis={attr.axis}", f"descending={attr.descending}", f"ties={attr.ties.value!r}"]
    elif value.op == "windows":
        args += (f"{name}={number}" for name, number in attr._asdict().items())
    elif attr is not None and value.op != "custom":
        args.append(f"{'axes' if isinstance(attr, tuple) else 'axis'}={attr}")
    return f"{value.op}({', '.join(args)})"


def _lines(values: list[Value], names: dict[Value, str], numbers: "count[int]") -> list[str]:
    lines = []
    for value in values:
        if value in names:
            continue
        if value.op == "constant":
            names[value] = repr(value.attr)
        elif not value.args and value.op != "index":
            names[value] = value.name
            lines.append(f"{value.name}: {type_of(value)}")
        else:
            names[value] = f"v{next(numbers)}"
            lines.append(f"{names[value]}: {type_of(value)} = {_call(value, names)}")
            if value.op == "custom":
                lines += (f"    {line}" for line in _gradient(value, names, numbers))
    return lines


def _gradient(value: Value, names: dict[Value, str], numbers: "count[int]") -> list[str]:
    rule: Gradient = value.attr
    inputs = len(rule.formulas)
    own = {rule.cotangent: f"grad({names[value]})", rule.result: names[value]}
    own |= zip(rule.captured, map(names.__getitem__, value.args[1 + inputs :]), strict=True)
    lines = _lines(ancestors(rule.formulas, own.__contains__), own, numbers)
    pairs = zip(value.args[1:], rule.formulas, strict=False)
    return lines + [f"grad({names[x]}) += {own[formula]}" for x, formula in pairs]


def named(value: Value, loop: Loop) -> str:
    """Return a value's line in `text_of`, such as `v1: float32[B] = add(carry0, v0)`."""
    if not value.args:
        return f"`{value.attr if value.op == 'constant' else value.name}: {type_of(value)}`"
    names: dict[Value, str] = {}
    _lines(ancestors([*loop.carries, *loop.roots, value]), names, count())
    return f"`{names[value]}: {type_of(value)} = {_call(value, names)}`"


def text_of(loop: Loop) -> str:
    """Return a loop as text. It says everything that the loop's meaning depends on."""
    names: dict[Value, str] = {}
    values = ancestors([*loop.carries, *loop.roots])
    leaves = [value for value in values if not value.args and value.op != "index"]
    leaves.sort(key=lambda value: (value.op, value.attr))
    lines = _lines([*leaves, *values], names, count())
    lines += (f"next {carry.name} = {names[value]}" for carry, value in loop.carries.items())
    for target, value in loop.results.items():
        lines.append(f"{target.name} {'+=' if target.op in SUMS else '='} {names[value]}")
    for target, block, left, right in loop.outers:
        lines.append(f"{target.name}{_block(block)} += outer({names[left]}, {names[right]})")
    return "\n".join(lines)
