"""What many tests share."""

from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch

ROOT = Path(__file__).parent.parent
DATA = ROOT.parent / "shared" / "data"

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the real data sets are not at hand")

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
