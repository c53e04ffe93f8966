"""The text of an export's header and source. What a user has named stays text in both."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from torchnerv.compiler.backends.c.library import definitions, with_prefix
from torchnerv.compiler.backends.c.program import Program
from torchnerv.compiler.backends.c.text import TYPES, literal, string

Fact = int | float | str | Sequence[str]

_SHORT_FRAME = 40  # lines
_SPILLS = 2048  # bytes of stack that an optimising compiler may take beside the arrays

_ON_THE_STATE = """
/* Only `faults` is meant to be read. It counts the frames since the reset whose outputs may not
   be the model's, as after an index that is out of range. */"""
_OPENING = """\
#include <math.h>
#include <string.h>

/* In ISO modes, GCC would keep each multiplication apart from its addition. */
#if defined(__clang__)
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wpass-failed"
#elif defined(__GNUC__)
#pragma GCC push_options
#pragma GCC optimize("fp-contract=fast")
#endif
"""
_CLOSING = """\
#if defined(__clang__)
#pragma clang diagnostic pop
#elif defined(__GNUC__)
#pragma GCC pop_options
#endif
"""


def prefix_of(stem: str) -> str:
    """Return the identifier with which the names of a file's export begin."""
    name = "_".join(re.findall(r"[A-Za-z0-9]+", stem))
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


class Files(NamedTuple):
    """An export whose files have that `stem`.

    Attributes:
        paths: For each argument, where its tensor is in the step's `x` or `y`.
        facts: Further constants, by names that are identifiers.
    """

    program: Program
    stem: str
    paths: Sequence[str]
    facts: Mapping[str, Fact]

    @property
    def prefix(self) -> str:
        return prefix_of(self.stem)

    def _named(self, code: str) -> str:
        return with_prefix(code, self.prefix)

    @property
    def _signature(self) -> str:
        pointers = "".join(f"{argument.declaration}, " for argument in self.program.arguments)
        return f"void @process(@state *state, {pointers}size_t frames)"

    def _summary(self) -> Iterator[str]:
        program = self.program
        yield "/* A model that torchnerv has exported, as C99 that also compiles as C++."
        yield "   It never allocates, locks or writes a global. A state belongs to one stream."
        yield ""
        yield f"   Weights: {program.tables.bytes} bytes, which are constants."
        yield f"   State: {program.state_bytes} bytes."
        stack = program.stack_bytes + _SPILLS
        yield f"   Stack: {stack} bytes, of which {_SPILLS} are for an optimising compiler."
        if "sample_rate" in self.facts:
            yield f"   Sample rate: {self._spelled(self.facts['sample_rate'])} Hz."
        if "latency" in self.facts:
            yield f"   Latency: {self._spelled(self.facts['latency'])} time steps."
        yield "*/"

    @staticmethod
    def _spelled(fact: Fact) -> str:
        if isinstance(fact, str):
            return string(fact)
        if isinstance(fact, int | float):
            return literal(fact, torch.float64 if isinstance(fact, float) else torch.int64)
        return str(len(fact))

    def _constants(self) -> Iterator[str]:
        upper = self.prefix.upper()
        yield "/* The elements in one frame of each argument. */"
        for argument in self.program.arguments:
            yield f"#define {upper}_{argument.name.upper()}_SIZE {math.prod(argument.shape)}"
        for name, fact in self.facts.items():
            if isinstance(fact, int | float | str):
                yield f"#define {upper}_{name.upper()} {self._spelled(fact)}"
            else:
                yield f"#define {upper}_{name.upper()}_COUNT {self._spelled(fact)}"
                yield f"extern const char *const {self.prefix}_{name}[{len(fact)}]; /* in UTF-8 */"

    def _arguments(self) -> Iterator[str]:
        yield "/* Runs so many frames. Each pointer has its frames one after another, in row-major"
        yield "   order. An output may be the very memory of an input of its type and size."
        for argument, path in zip(self.program.arguments, self.paths, strict=True):
            shape = "".join(f"[{size}]" for size in argument.shape)
            role = "is read as" if argument.is_input else "is written with"
            kind = f"{TYPES[argument.dtype]} [frames]{shape}"
            yield f"   {argument.name}: {kind}, which {role} the step's {string(path)[1:-1]}."
        yield "*/"

    def header(self) -> str:
        members = "\n".join(f"    {member}" for member in self.program.members)
        return "\n".join(
            [
                *self._summary(),
                self._named("\n#ifndef @TORCHNERV_H\n#define @TORCHNERV_H\n"),
                "#include <stddef.h>\n#include <stdint.h>\n",
                '#ifdef __cplusplus\nextern "C" {\n#endif\n',
                *self._constants(),
                _ON_THE_STATE,
                self._named(f"typedef struct {{\n{members}\n}} @state;\n"),
                "/* Starts a stream. Call it before the first frame. */",
                self._named("void @reset(@state *state);\n"),
                *self._arguments(),
                self._named(f"{self._signature};\n"),
                "#ifdef __cplusplus\n}\n#endif\n\n#endif\n",
            ]
        )

    def _functions(self) -> tuple[str, str]:
        """Return the routines that the two functions call, and those functions."""
        program, arguments = self.program, self.program.arguments
        # Within the loop over frames, a compiler would keep a frame's constants on the stack.
        kind = "@APART" if len(program.frame) > _SHORT_FRAME else "@INLINE"
        taken = ", ".join(["@state *state", *(own.declaration for own in arguments)])
        names = ["state", *(own.name for own in arguments)]
        given = (f", {own.name} + k * {math.prod(own.shape)}" for own in arguments)
        functions = "\n".join(
            [
                *("void @reset(@state *state) {", *program.reset, "}\n"),
                f"{kind} void @frame({taken}) {{",
                *(*program.frame, *(f"    (void){name};" for name in names), "}\n"),
                f"{self._signature} {{",
                f"    for (size_t k = 0; k < frames; ++k) @frame(state{''.join(given)});\n}}\n",
            ]
        )
        return "\n\n".join(definitions(f"@ALIGNED {functions}", set())), functions

    def clashing_fact(self) -> str | None:
        """Return a fact whose name, in some letter case, is that of something else."""
        taken = {name.lower() for name in re.findall(r"@(\w+)", "".join(self._functions()))}
        taken |= {f"{argument.name}_size" for argument in self.program.arguments}
        taken |= {"torchnerv_h", *(f"{name}_count" for name in self.facts)}
        return next((name for name in self.facts if name in taken), None)

    def source(self) -> str:
        needed, functions = self._functions()
        tables = "\n".join(self.program.tables.definitions())
        lists = (
            f"const char *const {self.prefix}_{name}[{len(fact)}] = {{\n"
            + "".join(f"    {string(text)},\n" for text in fact)
            + "};\n"
            for name, fact in self.facts.items()
            if not isinstance(fact, int | float | str)
        )
        return "\n".join(
            [
                "/* A model that torchnerv has exported. Its header says how to use it. */\n",
                f'#include "{self.stem}.h"\n',
                self._named("\n".join([_OPENING, needed, "", tables, "", functions, _CLOSING])),
                *lists,
            ]
        )
