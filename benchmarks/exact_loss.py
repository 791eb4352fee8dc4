"""What ExactLoss adds to the training step of a small transformer.

python -m benchmarks.exact_loss [--device cuda]
"""

import argparse
import statistics
import time

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_devmove import ExactLoss

from .timing import QUIET, print_table, show_time, start

VOCABULARY, BATCHES, WARM_UP = 1000, 12, 4
# The layers, width, rows and positions.
SIZES = {"cpu": (2, 64, 8, 32), "cuda": (4, 256, 32, 128)}


class Transformer(L.LightningModule):
    """It times each batch from the start of one to the start of the next."""

    def __init__(self, layers, width, tells_count):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.net = nn.Sequential(
            nn.Embedding(VOCABULARY, width),
            nn.TransformerEncoder(layer, layers, enable_nested_tensor=False),
            nn.Linear(width, VOCABULARY),
        )
        self.tells_count, self.times = tells_count, []

    def training_step(self, batch):
        labels = batch["labels"].flatten()
        loss = nn.functional.cross_entropy(self.net(batch["input_ids"]).flatten(0, 1), labels)
        return {"loss": loss, "sample_size": (labels != -100).sum()} if self.tells_count else loss

    def on_train_batch_start(self, batch, index):
        if index in (WARM_UP, self.trainer.num_training_batches - 1):
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def make_batches(count, rows, positions):
    """From a tenth to all of a batch's positions are labelled."""
    batches = []
    for share in torch.empty(count).uniform_(0.1, 1):
        ids = torch.randint(VOCABULARY, (rows, positions))
        labels = ids.masked_fill(torch.rand(ids.shape) > share, -100)
        batches.append({"input_ids": ids, "labels": labels})
    return batches


def seconds_a_batch(device, batches, accumulation, tells_count, is_exact):
    torch.manual_seed(0)
    model = Transformer(*SIZES[device][:2], tells_count)
    callbacks = [ExactLoss("labels")] if is_exact else []
    options = {"accelerator": device, "accumulate_grad_batches": accumulation, **QUIET}
    loader = DataLoader(batches, batch_size=None, pin_memory=device == "cuda")
    L.Trainer(callbacks=callbacks, **options).fit(model, loader)
    return (model.times[1] - model.times[0]) / (len(batches) - 1 - WARM_UP)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cpu")
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    start(options.device)
    torch.manual_seed(0)
    layers, width, *shape = SIZES[options.device]
    timed = BATCHES * (1 if options.device == "cpu" else 4)
    batches, rows = make_batches(WARM_UP + timed + 1, *shape), []
    for accumulation in (1, 4):
        for tells_count in (False, True):
            times = {False: [], True: []}
            for turn in range(options.rounds):  # in turns, so that drift hits both alike
                for is_exact in (False, True) if turn % 2 else (True, False):
                    case = options.device, batches, accumulation, tells_count, is_exact
                    times[is_exact].append(seconds_a_batch(*case))
            added = [exact / stock - 1 for stock, exact in zip(times[False], times[True])]
            low, middle, high = statistics.quantiles(added)
            count = '`"sample_size"`' if tells_count else '`"labels"`'
            medians = [show_time(statistics.median(found)) for found in times.values()]
            rows.append(
                [accumulation, count, *medians, f"{middle:+.1%}", f"{low:+.1%} to {high:+.1%}"]
            )
    title = f"A batch of {shape[0]} x {shape[1]} tokens through {layers} layers of width {width}"
    header = ["Accumulation", "Count", "Lightning", "With ExactLoss", "Added", "Quartiles"]
    print_table(title, header, rows)


if __name__ == "__main__":
    main()
