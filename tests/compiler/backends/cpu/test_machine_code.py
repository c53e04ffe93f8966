"""Compiling beside other threads, other users of llvmlite, and a fork."""

import gc
import multiprocessing
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import pytest

from torchnerv.compiler.backends.cpu.primitives.machine_code import native_function
from torchnerv.compiler.backends.cpu.primitives.vectors import store_number


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHNERV_CACHE", str(tmp_path))


def doubled(number, meanwhile=lambda: None):
    def emit(address):
        meanwhile()
        store_number(address + 8, (address.word(0) + number).value)

    words = array("q", [number, 0])
    native_function(f"plus {number}", emit)(words.buffer_info()[0])
    return words[1]


def folded_by_another_user(number):
    """Use LLVM's global context and its standard passes, as Numba does."""
    llvm.initialize_native_target()
    machine = llvm.Target.from_default_triple().create_target_machine()
    module = llvm.parse_assembly(f"define i64 @f() {{ %x = mul i64 {number}, 2\n ret i64 %x }}")
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    passes.getModulePassManager().run(module, passes)
    return int(str(module).partition("ret i64")[2].split()[0])


def test_threads_compile_at_once():
    with ThreadPoolExecutor(4) as pool:
        jobs = [
            pool.submit(work, n // 2)
            for n in range(16)
            for work in (doubled, folded_by_another_user)
        ]
    assert [job.result() for job in jobs] == [n // 4 * 2 for n in range(32)]
    assert gc.isenabled()


def check_in_the_child():
    assert (doubled(100), doubled(101), gc.isenabled()) == (200, 202, True)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_fork_during_another_threads_compile():
    compiling = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(doubled, 100, lambda: (compiling.set(), time.sleep(0.2)))
        compiling.wait()
        child = multiprocessing.get_context("fork").Process(target=check_in_the_child, daemon=True)
        child.start()
    child.join(30)
    assert (job.result(), child.exitcode, doubled(102)) == (200, 0, 204)
