"""Random programs with a time loop, as source, and a shrinker for those that fail."""

import ast
import random
import re
from textwrap import indent

from tests.autofuse.random_hazards import CHANGES, HAZARDS
from tests.autofuse.random_parts import CARRIES, CHOICES, COMMON, HEADS, TANGLE

SIGNATURE = "self, x, xb, more, z, mask, words"
# How the loop stands in its function.
SURROUNDINGS = [
    *["{}"] * 8,
    *["try:\n{indented}\nexcept Exception as error:\n    caught = repr(error)"] * 4,
    "with torch.no_grad():\n{indented}",
    "for layer in range(2):\n{indented}",
]
# Loops whose body is the function `step`.
CALLS = [
    "results = [step(t) for t in range(n)]",
    "results = torch.stack([step(t) for t in reversed(range(n)) if t != 6])",
    "results = sum(step(t) for t in range(n))",
    "results = []\nfor t in range(n):\n    results.append(step(t))",
]
_ENDING_A_WHILE = "t += 1", "t -= 1", "if t >= n:", "done.append", "t = left.pop"


class Writer:
    """Fills in the parts of one program, in the order in which a step runs them."""

    def __init__(self, rng):
        self.rng, self.values, self.parts = rng, [], 0

    def fill(self, part):
        self.parts += 1
        filled = [re.sub(r"(?<![.\w])Y\b", f"y{self.parts}", self._drawn(text)) for text in part]
        if re.search(r"\bY\b", "\n".join(part)):
            self.values.append(f"y{self.parts}")
        return [re.sub(r"(?<=[a-z])_\b", self._own, text) for text in filled]

    def _own(self, match):
        """A method that writes in place keeps its name."""
        is_method = re.search(r"\.(add|mul|copy)$", match.string[: match.start()])
        return "_" if is_method else f"_{self.parts}"

    def _drawn(self, text):
        return re.sub(r"\b[VXFZNCKSPERIO]\b", lambda match: self._draw(match[0]), text)

    def _draw(self, letter):
        if letter == "K":
            return str(self.rng.randrange(20))
        if letter == "V":
            return self.rng.choice(self.values[-3:]) if self.values else self._draw("X")
        text = self._drawn(self.rng.choice(CHOICES[letter]))
        return text if letter == "S" else f"({text})"


def random_program(seed, size=3):
    """The source of a program with up to `size` common parts, and up to two hazards.

    Every fourth is a tangle of aliases instead.
    """
    rng = random.Random(seed)
    writer, in_function = Writer(rng), rng.random() < 0.15
    hazards = HAZARDS
    if in_function:
        hazards = [part for part in HAZARDS if not re.search("break|continue|return", part[1])]
    parts = rng.choices(COMMON, k=rng.randint(1, size))
    parts += rng.choices(hazards, k=rng.choice([0, 0, 1, 1, 1, 2]))
    parts += rng.choices(CARRIES, k=rng.choice([0, 0, 1]))
    rng.shuffle(parts)
    parts.insert(rng.choice([0, 0, 0, 1]), rng.choice(CARRIES))
    if seed % 4 == 3:
        parts = [(TANGLE, "Y = X" + "\nS" * rng.randint(2, size + 2), "")]

    start, head, first = ("", "", "") if in_function else writer.fill(rng.choice(HEADS))
    before, body, after = map("\n".join, zip(*map(writer.fill, parts), strict=True))
    if in_function:
        shared = sorted(_assigned(before) & _assigned(body))
        body = f"nonlocal {', '.join(shared)}\n{body}" if shared else body
        before += "\ndef step(t):\n" + _indented(f"{body}\nreturn {writer.values[-1]}")
        loop = rng.choice(CALLS)
    else:
        loop = f"{start}\n{head}:\n{_indented(first)}\n{_indented(body)}"
        if rng.random() < 0.15:
            loop += "\nelse:\n    ended = t"
    loop = rng.choice(SURROUNDINGS).format(loop, indented=_indented(loop))
    code = f"n = len(x)\n{before}\n{loop}\n{after}\nreturn variables()"
    if rng.random() < 0.3:  # What no code reads after a loop allows shorter ways.
        names = sorted(name for name in _assigned(code) if not re.match(r"ys_|y\d|t$", name))
        code = code.replace("variables()", f"variables({' '.join(names)!r})")
    changes = sorted(rng.sample(CHANGES, 2), key=CHANGES.index)
    return source_of(code, "\n".join(changes), is_method=rng.random() < 0.5)


def source_of(code, change="", is_method=False):
    """A function `run` or a class `Model` with that code, and a function `change`."""
    source = f"def {'forward' if is_method else 'run'}({SIGNATURE}):\n{_indented(code)}"
    source = f"class Model(Layers):\n{_indented(source)}" if is_method else source
    change = _indented(f"{change}\nreturn {SIGNATURE.removeprefix('self, ')}")
    return ast.unparse(ast.parse(f"{source}\ndef change({SIGNATURE}):\n{change}"))


def _indented(code):
    return indent(code, "    ")


def _assigned(code):
    names = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name))
    return {name.id for name in names if not isinstance(name.ctx, ast.Load)}


def _blocks(tree):
    fields = ((node, name) for node in ast.walk(tree) for name in ("body", "orelse", "finalbody"))
    return [block for node, name in fields if isinstance(block := getattr(node, name, 0), list)]


def _smaller(source):
    """Each program with one statement deleted, or replaced by its body."""
    for b, block in enumerate(_blocks(ast.parse(source))):
        for k in reversed(range(len(block))):
            is_needed = isinstance(block[k], ast.Pass | ast.Return | ast.FunctionDef | ast.ClassDef)
            if is_needed or ast.unparse(block[k]).startswith(_ENDING_A_WHILE):
                continue
            for keeps_body in range(1 + hasattr(block[k], "body")):
                tree = ast.parse(source)
                own = _blocks(tree)[b]
                own[k : k + 1] = own[k].body if keeps_body else []
                own[:] = own or [ast.Pass()]
                yield ast.unparse(tree)


def shrunk(source, fails):
    """A program that still fails, and does not once any other statement is deleted."""
    while smaller := next(filter(fails, _smaller(source)), None):
        source = smaller
    return source
