"""A step as two files of plain C."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from torchnerv.compiler.backends.c.files import Fact, Files
from torchnerv.compiler.backends.c.program import emit
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.errors import BackendError, UserError
from torchnerv.loops.call import Step
from torchnerv.loops.run import in_full
from torchnerv.loops.standalone import standalone
from torchnerv.serialization.c_check import check_code
from torchnerv.utils.atomic import replacing

SUFFIX = ".c"
MAX_WEIGHT_BYTES = 2**26  # whose source has 200 MB, and takes a compiler gigabytes


def _checked_path(path: str | os.PathLike[str]) -> Path:
    file = Path(path).expanduser()
    if file.suffix.lower() != SUFFIX:
        raise UserError(f"the path must end in {SUFFIX}, got {file}")
    if not file.stem.isprintable() or re.search(r"""["'\\]|\?\?""", file.stem):
        raise UserError(f"C cannot include a header that is named like {file.name!r}: rename it")
    for own in (file, file.with_suffix(".h")):
        if own.is_dir():
            raise UserError(f"{own} is a folder: choose another path")
    return file


def _checked_fact(name: Any, value: Any) -> Fact:
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name)):
        raise UserError(f"a key of metadata must be a name such as sample_rate, got {name!r}")
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) or (isinstance(value, int | float) and abs(value) < 2**63):
        return value
    if isinstance(value, list | tuple) and value and all(isinstance(x, str) for x in value):
        return value
    raise UserError(
        f"metadata[{name!r}] must be a finite number, a string or a list of strings, got {value!r}"
    )


def export_c(
    step: Step,
    init: Any,
    x: Any,
    path: str | os.PathLike[str],
    *,
    metadata: Mapping[str, Any] | None = None,
    check: bool = True,
) -> None:
    """Write a step as plain C with its weights, for a program that has no Python and no torch.

    For `amp.c` it also writes `amp.h`, which declares the struct `amp_state` and these functions:

        void amp_reset(amp_state *state);
        void amp_process(amp_state *state, const float *x, float *y, size_t frames);

    Each tensor of `x`, and then of `y`, is one pointer. Integers are `int32_t`, unless they are
    bytes. The code never allocates, locks or writes a global, so it may run in an audio thread.

    Args:
        step: Takes `(carry, x)` and returns `(carry, y)`, as for `scan`. It is left as it is.
        init: The carry of one row, to which `reset` goes back. It is None if there is no state.
        x: An example of one frame of one row. It is None if the step takes no input.
        path: The source file. It and its header are replaced if they exist.
        metadata: Further constants for the header: numbers, strings and lists of strings, such as
            `{"sample_rate": 48000, "latency": 0, "classes": ["yes", "no"]}`.
        check: First compile the code and compare it with the step, if a C compiler is installed.

    Raises:
        UserError: The step has no form in C, has over 64 MiB of weights, or fails the check. The
            message has the line to blame, and nothing has been written.

    Example:
        >>> cell = nn.GRUCell(1, 16)
        >>> def step(h, x):
        ...     h = cell(x, h)
        ...     return h, h.sum(1)
        >>> export_c(step, torch.zeros(1, 16), torch.zeros(1, 1), "amp.c")
        >>> "void amp_reset(amp_state *state);" in open("amp.h").read()
        True
    """
    file = _checked_path(path)
    facts = {name: _checked_fact(name, value) for name, value in (metadata or {}).items()}
    try:
        own = standalone(step, init, x)
    except Unsupported as refusal:
        raise BackendError(f"This cannot be exported to C: {in_full(refusal, step)}") from None
    program = emit(own.loop, own.tensors, own.numbers, own.inputs, own.fault)
    if program.tables.bytes > MAX_WEIGHT_BYTES:
        raise UserError(
            f"the weights take {program.tables.bytes:,} bytes, and C may have "
            f"{MAX_WEIGHT_BYTES:,}: make large layers binary, or export to ONNX"
        )
    trees = own.call.x_tree, own.y_tree
    files = Files(
        program, file.stem, [tree.path(k) for tree in trees for k in range(tree.size)], facts
    )
    if name := files.clashing_fact():
        raise UserError(f"the export has another use for the name {name}: rename it in metadata")
    header, source = files.header(), files.source()
    if check:
        check_code(files, header, source, own)
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as new_source, replacing(file.with_suffix(".h")) as new_header:
        new_source.write_text(source, "utf-8")
        new_header.write_text(header, "utf-8")
