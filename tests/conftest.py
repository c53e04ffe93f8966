import gc
import os
import re
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.gru_case")


if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports Triton


# Costly cases of tests whose other cases run in CI.
SLOW_CASES = [
    r"test_awkward_sizes\[triton on cpu-257",
    r"test_half_precision\[triton on cpu-136",
    r"test_any_options\[triton on cpu-torch.float32",
    r"by_finite_differences\[triton on cpu",
    r"does_not_depend_on_the_length\[(triton|stepped|cudnn) on cpu",
    r"test_compiles_and_fits\[80",
    r"test_every_config_trains_and_opens_without_trust\[(model|data|scheduler)=",
    r"(without_state|without_trust)\[(experiment=)?(alexnet|cifar10)",
    r"test_each_way_to_share_the_work\[case2-2-units-(False|True-torch.float32)",
    r"combine_across_a_resume\[(max_steps|.*max_steps=18)",
    r"test_a_signal_to_one_of_two_ranks\[SIGKILL",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if re.search("|".join(SLOW_CASES), item.name):
            item.add_marker("slow")
    # Else each full collection walks through all of torch and Lightning.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seeded_and_exact():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TORCHNERV_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def real_data():
    if "TORCHNERV_DATA" not in os.environ:
        pytest.skip("TORCHNERV_DATA does not name the folder of public data")
    return Path(os.environ["TORCHNERV_DATA"])
