import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# No deadline: the first example of a width waits for its kernel to compile.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets that CONTRIBUTING.md describes."""
    if not os.environ.get("OUTSIZE_TEST_DATA"):
        pytest.skip("OUTSIZE_TEST_DATA does not name a folder of real data sets")
    return Path(os.environ["OUTSIZE_TEST_DATA"])
