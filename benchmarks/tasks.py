"""Multi-task losses beside the code that a skilled user would write by hand.

python -m benchmarks.tasks [--device cuda] [--toxcast toxcast_ecfp.npz]
"""

import argparse
import gc
import statistics
from functools import partial

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torchmetrics.classification import BinaryAUROC, MultilabelAUROC

from lightning_devmove import (
    BinaryTask,
    MulticlassTask,
    MultiTaskMixin,
    RegressionTask,
    gather_losses,
)

from .timing import QUIET, compare, keep_freed_memory, print_table, show_time, start

bce = F.binary_cross_entropy_with_logits


def by_column(output, label):
    """Its use of a shape hides that it is elementwise."""
    return bce(output, label.view(output.shape), reduction="none")


def holey(rows, columns, missing):
    return (
        torch.rand(rows, columns)
        .round()
        .masked_fill(torch.rand(rows, columns) < missing, torch.nan)
    )


def looped_columns(output, label):
    losses = []
    for scores, golds in zip(output.unbind(1), label.unbind(1)):
        known = ~golds.isnan()
        if known.any():
            losses.append(bce(scores[known], golds[known]))
    return torch.stack(losses).sum()


def vectorised_columns(output, label):
    known = ~label.isnan()
    losses = bce(output, label.nan_to_num(), reduction="none") * known
    return (losses.sum(0) / known.sum(0).clamp(min=1)).sum()


def columns(rows, count, missing, device, **options):
    output = torch.randn(rows, count, device=device, requires_grad=True)
    label, tasks = (
        holey(rows, count, missing).to(device),
        [BinaryTask("y", columns=range(count), **options)],
    )
    return {
        "ours": lambda: gather_losses(tasks, output, {"y": label}).loss,
        "per-task loop": partial(looped_columns, output, label),
        "by hand": partial(vectorised_columns, output, label),
    }


def heads(count, device):
    widths = {f"head{n}": 2 + n * 7 % 19 for n in range(count)}
    outputs = {n: torch.randn(128, w, device=device, requires_grad=True) for n, w in widths.items()}
    batch = {
        n: torch.randint(w, (128,)).masked_fill(torch.rand(128) < 0.4, -100).to(device)
        for n, w in widths.items()
    }
    tasks = [MulticlassTask(name) for name in widths]

    def looped():
        return sum(F.cross_entropy(outputs[name], label) for name, label in batch.items())

    return {"ours": lambda: gather_losses(tasks, outputs, batch).loss, "by hand": looped}


def segmentation(device):
    output = torch.randn(4, 21, 256, 256, device=device, requires_grad=True)
    label = (
        torch.randint(21, (4, 256, 256)).masked_fill(torch.rand(4, 256, 256) < 0.1, 255).to(device)
    )
    tasks = [MulticlassTask("y", class_dim=1, ignore_index=255)]
    return {
        "ours": lambda: gather_losses(tasks, output, {"y": label}).loss,
        "by hand": partial(F.cross_entropy, output, label, ignore_index=255),
    }


def print_times(title, times_by_work, left_out_of_mean=()):
    rows, ratios = [], []
    for work, times in times_by_work.items():
        ours, peers = times["ours"], (times.get("by hand"), times.get("per-task loop"))
        rows.append([work, show_time(ours), *(f"{t / ours:.2f}x" if t else "" for t in peers)])
        if work not in left_out_of_mean:
            ratios.append(times["by hand"] / ours)
    rows.append(["geometric mean", "", f"{statistics.geometric_mean(ratios):.2f}x", ""])
    print_table(title, ["Work", "Ours", "Against code by hand", "Against a per-task loop"], rows)


def losses(device, timed):
    cases = {
        "Tox21: 128 rows x 12 columns": columns(128, 12, 0.17, device),
        "ToxCast: 128 x 617": columns(128, 617, 0.71, device),
        "24 multiclass heads": heads(24, device),
        "128 x 2": columns(128, 2, 0.3, device),
        "128 x 5,000": columns(128, 5000, 0.71, device),
        "8 x 617": columns(8, 617, 0.71, device),
        "4,096 x 617": columns(4096, 617, 0.71, device),
        "128 x 617, 90% labelled": columns(128, 617, 0.1, device),
        "ToxCast with a custom loss": columns(
            128, 617, 0.71, device, loss=partial(bce, reduction="none")
        ),
        "ToxCast with a loss that is called by column": columns(
            128, 617, 0.71, device, loss=by_column
        ),
        "240 multiclass heads": heads(240, device),
        "segmentation: 4 x 21 x 256 x 256": segmentation(device),
    }
    times = {}
    for name, contenders in cases.items():
        ours, by_hand = contenders["ours"](), contenders["by hand"]()
        torch.testing.assert_close(ours, by_hand, rtol=1e-3, atol=0)
        steps = {key: lambda loss=loss: loss().backward() for key, loss in contenders.items()}
        times[name] = timed(steps, rounds=5)
    print_times("gather_losses and backward", times)


class Plain(L.LightningModule):
    def __init__(self, *widths):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(*widths[:2]), nn.ReLU())
        self.head = nn.Linear(*widths[1:])

    def forward(self, batch):
        return self.head(self.body(batch["x"]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Vectorised(Plain):
    loss = staticmethod(vectorised_columns)

    def setup(self, stage):
        self.auroc = MultilabelAUROC(self.head.out_features, ignore_index=-1, validate_args=False)

    def training_step(self, batch):
        loss = self.loss(self(batch), batch["y"])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch):
        output = self(batch)
        self.log("val/loss", self.loss(output, batch["y"]), batch_size=len(output))
        self.update(output.sigmoid(), batch["y"])

    def update(self, probs, label):
        self.auroc.update(probs, label.nan_to_num(-1).long())

    def on_validation_epoch_end(self):
        self.log("val/auroc", self.auroc.compute())


class VectorisedWithTrainMetrics(Vectorised):
    def setup(self, stage):
        super().setup(stage)
        self.train_auroc = self.auroc.clone()

    def training_step(self, batch):
        output = self(batch)
        self.log("train/loss", loss := self.loss(output, batch["y"]))
        self.train_auroc.update(output.detach().sigmoid(), batch["y"].nan_to_num(-1).long())
        return loss

    def on_train_epoch_end(self):
        self.log("train/auroc", self.train_auroc.compute())


class Bare(Plain):
    """The network and the optimizer, with next to no loss and no metric."""

    def training_step(self, batch):
        return self(batch).sum()

    validation_step = training_step


class Looped(Vectorised):
    loss = staticmethod(looped_columns)

    def setup(self, stage):
        self.aurocs = [BinaryAUROC(validate_args=False) for _ in range(self.head.out_features)]

    def update(self, probs, label):
        for auroc, scores, golds in zip(self.aurocs, probs.unbind(1), label.unbind(1)):
            if (known := ~golds.isnan()).any():
                auroc.update(scores[known], golds[known].long())

    def on_validation_epoch_end(self):
        self.log(
            "val/auroc", torch.stack([m.compute() for m in self.aurocs if m.update_called]).mean()
        )


class Ours(MultiTaskMixin, Plain):
    train_metrics = False

    def configure_tasks(self):
        return [
            BinaryTask("y", columns=range(self.head.out_features), metrics={"auroc": BinaryAUROC()})
        ]


class OursWithTrainMetrics(Ours):
    train_metrics = True


class PlainDense(Plain):
    def training_step(self, batch):
        loss = F.mse_loss(self(batch), batch["y"])
        self.log("train/loss", loss)
        return loss


class OursDense(MultiTaskMixin, Plain):
    def configure_tasks(self):
        return [RegressionTask("y")]


class PlainTokens(Plain):
    def training_step(self, batch):
        return F.cross_entropy(self(batch).flatten(0, 1), batch["y"].flatten())


class IndexedTokens(Plain):
    def training_step(self, batch):
        known = batch["y"] != -100
        loss = F.cross_entropy(self.head(self.body(batch["x"])[known]), batch["y"][known])
        self.log("train/loss", loss)
        return loss


class OursTokens(MultiTaskMixin, Plain):
    def configure_tasks(self):
        return [MulticlassTask("y")]

    def forward(self, batch):
        return self.head(self.active["y"].select(self.body(batch["x"])))


class PlainWide(Plain):
    def training_step(self, batch):
        loss = vectorised_columns(self(batch), batch["y"])
        self.log("train/loss", loss)
        return loss


class OursWide(MultiTaskMixin, Plain):
    def configure_tasks(self):
        return [BinaryTask("y", columns=range(self.head.out_features))]


class Pixels(Plain):
    def __init__(self, *widths):
        super().__init__(*widths)
        self.body = nn.Sequential(nn.Conv2d(*widths[:2], 3, padding=1), nn.ReLU())
        self.head = nn.Conv2d(*widths[1:], 1)


class PlainPixels(Pixels):
    def training_step(self, batch):
        loss = F.cross_entropy(self(batch), batch["y"], ignore_index=255)
        self.log("train/loss", loss)
        return loss


class OursPixels(MultiTaskMixin, Pixels):
    def configure_tasks(self):
        return [MulticlassTask("y", class_dim=1, ignore_index=255)]


class OursFullLogits(MultiTaskMixin, Plain):
    def configure_tasks(self):
        return [MulticlassTask("y")]


def epoch(model_type, widths, device, inputs, labels, batch_size, validation_share=0.0, laps=1):
    """A function that fits for one epoch. The batches are ready-made, so loading costs nothing."""
    pairs = zip(inputs.split(batch_size), labels.split(batch_size))
    batches = [{"x": x, "y": y} for x, y in pairs] * laps
    cut = round(len(batches) * (1 - validation_share))
    loaders = [
        torch.utils.data.DataLoader(b, None, collate_fn=dict)
        for b in (batches[:cut], batches[cut:])
        if b
    ]
    return lambda: L.Trainer(**QUIET, accelerator=device).fit(model_type(*widths), *loaders)


def peak_bytes(function, device):
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()


def epochs(device, timed, toxcast):
    inputs, labels = (torch.rand(8597, 1024) < 0.03).float(), holey(8597, 617, 0.71)
    if toxcast:
        data = np.load(toxcast)
        inputs = torch.from_numpy(np.unpackbits(data["bits"], axis=1)).float()
        labels = torch.from_numpy(data["labels"])
    found, bare = {}, []
    for count in (12, 617):
        types = {
            "ours": Ours,
            "all": OursWithTrainMetrics,
            "per-task loop": Looped,
            "by hand": Vectorised,
            "by hand, all": VectorisedWithTrainMetrics,
            "bare": Bare,
        }
        setup = (1024, 512, count), device, inputs, labels[:, :count].contiguous(), 128, 0.1
        times = timed({key: epoch(model, *setup) for key, model in types.items()}, rounds=5)
        with_all = {"by hand": times["by hand, all"]}
        bare.append(f"{count} columns, the bare network")
        found[f"{count} columns, with validation AUROC"] = times
        found[f"{count} columns, with training AUROC too"] = {"ours": times["all"], **with_all}
        found[bare[-1]] = {"ours": times["bare"], **with_all}
    setup = (32, 64, 1), device, torch.rand(32 * 200, 32), torch.rand(32 * 200, 1), 32
    dense = {"ours": epoch(OursDense, *setup), "by hand": epoch(PlainDense, *setup)}
    found["one dense task, small model"] = timed(dense, rounds=9)
    laps = 20 if device == "cuda" else 2
    pixels = torch.randint(21, (16, 256, 256)).masked_fill(torch.rand(16, 256, 256) < 0.1, 255)
    large = {
        "batches of 4,096 x 617": (OursWide, PlainWide, (256, 512, 617), 4096),
        "segmentation: 4 x 21 x 256 x 256, two convolutions": (
            OursPixels,
            PlainPixels,
            (3, 16, 21),
            4,
        ),
    }
    data = (torch.rand(16384, 256), holey(16384, 617, 0.71)), (torch.rand(16, 3, 256, 256), pixels)
    for (name, (ours, plain, widths, size)), pair in zip(large.items(), data):
        models = {"ours": ours, "by hand": plain}
        fits = {key: epoch(m, widths, device, *pair, size, laps=laps) for key, m in models.items()}
        found[name] = timed(fits, rounds=5)
    size = 128 if device == "cuda" else 32
    labels = torch.randint(30_000, (2 * size, 128))
    labels = labels.masked_fill(torch.rand(labels.shape) > 0.15, -100)
    setup = (64, 256, 30_000), device, torch.rand(*labels.shape, 64), labels, size
    models = {"ours": OursTokens, "by hand": IndexedTokens}
    tokens = {key: epoch(model, *setup, laps=laps) for key, model in models.items()}
    found["30,000-class token head, 15% labelled"] = timed(tokens, rounds=3)
    print_times("Trainer.fit", found, left_out_of_mean=bare)
    ours, by_hand = (peak_bytes(function, device) / 2**20 for function in tokens.values())
    print(f"\nToken head, peak memory: {ours:.0f} MiB, against {by_hand:.0f} MiB by hand")
    for share in (1.0, 0.9, 0.4):
        labels = torch.randint(50_000, (8, 128)).masked_fill(torch.rand(8, 128) > share, -100)
        setup = (16, 16, 50_000), device, torch.rand(8, 128, 16), labels, 4
        ours, plain = (peak_bytes(epoch(m, *setup), device) for m in (OursFullLogits, PlainTokens))
        print(f"50,000 classes, {share:.0%} labelled: {ours / plain:.2f}x the plain loss's memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--toxcast", help="an .npz with packed fingerprint `bits` and `labels`")
    arguments = parser.parse_args()
    start(arguments.device)
    keep_freed_memory()
    torch.manual_seed(0)
    timed = partial(compare, wait=torch.cuda.synchronize) if arguments.device == "cuda" else compare
    losses(arguments.device, timed)
    epochs(arguments.device, timed, arguments.toxcast)
