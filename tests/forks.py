"""Runs a Python command in the fork of a process that has already imported torch and Lightning.

Those imports, which `conftest.py` lists, take longer than most commands need for their work.
torchnerv itself is imported anew in each fork. A test of what gets imported, or of anything that
Python or a library decides as it starts, needs the fresh interpreter of `helpers.python`.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import shortcuts
from tests.helpers import ROOT

PROCESSES = multiprocessing.get_context("forkserver")


def forked_python(*arguments, cwd=ROOT, check=True, **environment):
    """Run a script, `-m module` or `-c code` as `helpers.python` does, but in a fork."""
    arguments = [str(argument) for argument in arguments]
    environment = os.environ | {key: str(value) for key, value in environment.items()}
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = PROCESSES.Process(target=_run, args=(arguments, cwd, environment, outputs))
        process.start()
        try:
            process.join(400)
            assert process.exitcode is not None, f"{arguments} hangs"
        finally:
            process.kill()
        stdout, stderr = (file.read_text("utf-8") for file in outputs)
    assert not (check and process.exitcode), stdout + stderr
    return subprocess.CompletedProcess(arguments, process.exitcode, stdout, stderr)


def _run(arguments, cwd, environment, outputs):
    gc.freeze()  # else a collection walks through the libraries, and copies their pages
    for descriptor, file in enumerate(outputs, start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    _start_the_libraries_anew()
    folders = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = map(os.path.abspath, folders)
    shortcuts.install()
    try:
        _execute(arguments)
    finally:
        atexit._run_exitfuncs()  # which multiprocessing skips


def _start_the_libraries_anew():
    """Repeat what they take from chance and from the environment when they are imported."""
    import numpy as np
    import torch
    from lightning.fabric.utilities import rank_zero

    multiprocessing.set_start_method(None, force=True)
    np.random.seed()
    torch.seed()
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0


def _execute(arguments):
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = ["-m", *rest]
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            sys.path.insert(0, str(Path.cwd()))
            exec(code, {"__name__": "__main__"})
        case [script, *_]:
            sys.argv = arguments
            sys.path.insert(0, str(Path(script).resolve().parent))
            runpy.run_path(script, run_name="__main__")
