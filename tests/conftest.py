import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from .helpers import DATA

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
torch.set_num_threads(1)


def pytest_configure():
    if DATA is not None and not DATA.is_dir():
        raise pytest.UsageError(
            f"DEVMOVE_DATA must name the folder of the real data sets, but {DATA} is not a folder. "
            "Unset it to skip the tests that need them."
        )


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Lightning writes to the working directory and to the environment."""
    environment = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(environment)
