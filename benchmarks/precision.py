"""Master weights beside Lightning's precisions: convergence, step time and memory.

python -m benchmarks.precision [--device cuda] [--adme adme_ecfp.npz]
"""

import argparse
import gc
import statistics
import time

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_devmove import LossScaleGuard, MasterWeightsPrecision, MultiTaskMixin, RegressionTask

from .timing import QUIET, print_table, show_time, start

CONVERGED = ["32-true", "16-true", "16-mixed", "master float16", "bf16-true", "master bfloat16"]
TIMED = [
    "16-mixed",
    "16-mixed, guard",
    "master float16",
    "master float16, guard",
    "bf16-mixed",
    "master bfloat16",
    "32-true",
]


def make_trainer(setting, device, callbacks=(), **options):
    precision, _, guard = setting.partition(", ")
    if precision.startswith("master"):
        options["plugins"] = [MasterWeightsPrecision(precision.split()[1])]
    elif precision == "16-mixed":
        # By name it would be bfloat16 on a CPU. From the same scale, neither skips its first steps.
        scaler = torch.amp.GradScaler(device, init_scale=128.0)
        options["plugins"] = [MixedPrecision(precision, device, scaler)]
    else:
        options["precision"] = precision
    callbacks = [*callbacks, *([LossScaleGuard()] if guard else [])]
    return L.Trainer(**{**QUIET, **options}, accelerator=device, callbacks=callbacks)


class Properties(MultiTaskMixin, L.LightningModule):
    def __init__(self, inputs, tasks):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, tasks))

    def configure_tasks(self):
        columns = [str(column) for column in range(self.net[-1].out_features)]
        return [RegressionTask("property", label="1", columns=columns)]

    def forward(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def standardised(inputs, labels):
    centred = labels - labels.nanmean(0)
    return inputs, centred / centred.square().nanmean(0).sqrt()


def made_up_data():
    """Sparse bits and labels with holes, as in a table of assays."""
    generator = torch.Generator().manual_seed(0)
    inputs = (torch.rand(2048, 1024, generator=generator) < torch.linspace(0, 0.1, 1024)).float()
    labels = inputs @ torch.randn(1024, 6, generator=generator)
    labels[torch.rand(labels.shape, generator=generator) < 0.46] = torch.nan
    return inputs, labels


def read_adme(path):
    data = np.load(path)
    bits = torch.from_numpy(np.unpackbits(data["bits"], axis=1))
    return bits.float(), torch.from_numpy(data["labels"])


def training_loss(data, setting, device, epochs):
    """The last epoch's loss, as a mean over the tasks."""
    torch.manual_seed(0)
    inputs, labels = data.tensors
    model = Properties(inputs.shape[1], labels.shape[1])
    trainer = make_trainer(setting, device, max_epochs=epochs)
    order = torch.Generator().manual_seed(0)
    trainer.fit(model, DataLoader(data, batch_size=128, shuffle=True, generator=order))
    return trainer.callback_metrics["train/loss"].item() / labels.shape[1]


class Encoder(L.LightningModule):
    def __init__(self, width, depth):
        super().__init__()
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True)
                for _ in range(depth)
            )
        )

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.layers(batch)[..., 0].float(), batch[..., 1].float())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-5)


class Stopwatch(L.Callback):
    """The time of the steps after the first few."""

    def __init__(self, device, warm_up):
        self.wait = torch.cuda.synchronize if device == "cuda" else lambda: None
        self.warm_up = warm_up

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == self.warm_up:
            self.wait()
            self.began = time.perf_counter()

    def on_train_epoch_end(self, trainer, pl_module):
        self.wait()
        self.seconds = (time.perf_counter() - self.began) / (trainer.global_step - self.warm_up)


def time_and_memory(setting, device, shape, depth, steps):
    """Seconds a step, and the most bytes that were allocated on a CUDA device."""
    gc.collect()
    torch.manual_seed(0)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with torch.device(device):
        model, batch = Encoder(shape[-1], depth), torch.randn(shape)
    batches = [batch.to(_input_dtype(setting))] * (steps + 3)
    stopwatch = Stopwatch(device, warm_up=3)
    make_trainer(setting, device, [stopwatch]).fit(model, DataLoader(batches, batch_size=None))
    return stopwatch.seconds, torch.cuda.max_memory_allocated() if device == "cuda" else None


def _input_dtype(setting):
    """The batch is made ready beforehand, so that only the step is timed."""
    if not setting.startswith("master"):
        return torch.float32
    return torch.bfloat16 if "bfloat16" in setting else torch.float16


def print_convergence(name, data, device, epochs):
    losses = {setting: training_loss(data, setting, device, epochs) for setting in CONVERGED}
    rows = [
        (setting, f"{loss:.4f}", f"{loss / losses['32-true']:.3f}")
        for setting, loss in losses.items()
    ]
    title = f"Training loss in epoch {epochs}: {name}, a 1024-128-6 MLP, Adam"
    print_table(title, ["Precision", "Loss", "Against 32-true"], rows)


def print_steps(device, shape, depth, steps, rounds):
    runs = {setting: [] for setting in TIMED}
    for _ in range(rounds):
        for setting in TIMED:
            runs[setting].append(time_and_memory(setting, device, shape, depth, steps))
    seconds = {name: statistics.median(run[0] for run in found) for name, found in runs.items()}
    rows = [
        (
            setting,
            show_time(seconds[setting]),
            f"{seconds[setting] / seconds['16-mixed']:.2f}",
            "not measured" if found[-1][1] is None else f"{found[-1][1] / 2**20:,.0f} MiB",
        )
        for setting, found in runs.items()
    ]
    title = f"A training step: {depth} Transformer layers, AdamW, batches of {list(shape)}"
    print_table(title, ["Precision", "Step", "Against 16-mixed", "Peak memory"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--adme", help="a .npz file with packed `bits` and `labels`")
    options = parser.parse_args()
    start(options.device)
    name, data = ("ADME", read_adme(options.adme)) if options.adme else ("made-up", made_up_data())
    print_convergence(f"{name} data", TensorDataset(*standardised(*data)), options.device, epochs=3)
    if options.device == "cuda":
        print_steps("cuda", (32, 512, 768), depth=6, steps=8, rounds=2)
        print_steps("cuda", (8, 64, 256), depth=4, steps=20, rounds=3)
    else:
        print_steps("cpu", (2, 16, 64), depth=2, steps=10, rounds=5)


if __name__ == "__main__":
    main()
