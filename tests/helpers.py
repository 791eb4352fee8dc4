"""What many tests share."""

import os
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch

ROOT = Path(__file__).parent.parent
# A relative path starts at the checkout, since each test has a working directory of its own.
DATA = ROOT / os.environ["DEVMOVE_DATA"] if os.environ.get("DEVMOVE_DATA") else None

needs_data = pytest.mark.skipif(
    DATA is None, reason="set DEVMOVE_DATA to the folder of the real data sets"
)

QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def make_trainer(**options):
    return L.Trainer(**{**QUIET, **options})


def load_fingerprints(name):
    """Inputs and labels of "adme", "tox21" or "toxcast"."""
    data = np.load(DATA / f"{name}_ecfp.npz")
    bits = np.unpackbits(data["bits"], axis=1)
    return torch.from_numpy(bits).float(), torch.from_numpy(data["labels"])
