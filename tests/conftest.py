import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.gru_case")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def real_data():
    if "TORCHNERV_DATA" not in os.environ:
        pytest.skip("TORCHNERV_DATA does not name the folder of public data")
    return Path(os.environ["TORCHNERV_DATA"])
