import functools
import gc
import importlib.util
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import shortcuts

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.rnn_case")
# A shell starts a background job with Ctrl-C ignored, and several tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
multiprocessing.set_forkserver_preload(["torch._dynamo", "lightning", "triton.runtime.interpreter"])

os.environ["TORCHNERV_VERIFY"] = "1"  # the compiler checks each pass
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports Triton
# Inductor would build and load a trial program for each of the processor's vector extensions.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
shortcuts.install()


def pytest_collection_modifyitems():
    # Else each full collection walks through all of torch and Lightning.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_logfinish():
    # The same holds for what a test has imported or cached.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("real_data") and "TORCHNERV_DATA" not in os.environ:
        pytest.skip("TORCHNERV_DATA does not name the folder of public data")


@pytest.fixture(autouse=True)
def _seeded_and_exact():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory, pytestconfig):
    """Give each worker its own prepared data, but share kernels among all workers and runs."""
    folder = tmp_path_factory.mktemp("cache", numbered=False)
    kernels = pytestconfig.rootpath / ".pytest_cache" / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (folder / "kernels").symlink_to(kernels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHNERV_CACHE", str(folder))
        yield


@pytest.fixture(autouse=True, scope="session")
def _one_registry_for_onnx():
    """torch parses all its translations to ONNX for each export, which takes half a second."""
    if importlib.util.find_spec("onnxscript"):
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


@pytest.fixture
def real_data(request):
    assert request.node.get_closest_marker("real_data"), "mark the test with real_data"
    return Path(os.environ["TORCHNERV_DATA"])
