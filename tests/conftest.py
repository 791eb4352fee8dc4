import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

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


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Lightning writes to the working directory and to the environment."""
    environment = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(environment)
