"""What ExactLoss adds to the training step of a small transformer.

python -m benchmarks.exact_loss [--device cuda]
"""

import argparse
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_devmove import ExactLoss

from .timing import QUIET, keep_freed_memory, print_table, show_time, start

VOCABULARY, BATCHES_A_TURN, WARM_UP_TURNS = 1000, 4, 3
# The layers, width, rows and positions.
SIZES = {"cpu": (2, 64, 8, 32), "cuda": (4, 256, 32, 128)}


class Transformer(L.LightningModule):
    def __init__(self, layers, width, tells_count):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.net = nn.Sequential(
            nn.Embedding(VOCABULARY, width),
            nn.TransformerEncoder(layer, layers, enable_nested_tensor=False),
            nn.Linear(width, VOCABULARY),
        )
        self.tells_count = tells_count

    def training_step(self, batch):
        labels = batch["labels"].flatten()
        loss = nn.functional.cross_entropy(self.net(batch["input_ids"]).flatten(0, 1), labels)
        return {"loss": loss, "sample_size": (labels != -100).sum()} if self.tells_count else loss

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


class Turns(L.Callback):
    """Two fits take turns of a few batches, so that drift hits both alike."""

    def __init__(self, own, other):
        self.own, self.other, self.seconds, self.began = own, other, [], None

    def on_train_batch_start(self, trainer, module, batch, index):
        if index % BATCHES_A_TURN:
            return
        if self.began is not None:
            self.seconds.append((now(module.device) - self.began) / BATCHES_A_TURN)
            self.other.release()
        assert self.own.acquire(timeout=60), "the other fit has failed"
        self.began = now(module.device)

    def on_train_end(self, *_):
        self.other.release()


def now(device):
    if device.type == "cpu":
        return time.thread_time()  # other processes on the same cores don't count
    torch.cuda.synchronize()
    return time.perf_counter()


def side_by_side(device, batches, accumulation, tells_count):
    """The seconds a batch in each turn, without and with ExactLoss."""
    first, second = threading.Semaphore(1), threading.Semaphore(0)
    clocks, fits = (Turns(first, second), Turns(second, first)), []
    with ThreadPoolExecutor(2) as threads:
        for clock, added in zip(clocks, ([], [ExactLoss("labels")])):
            torch.manual_seed(0)
            model = Transformer(*SIZES[device][:2], tells_count)
            options = {"accelerator": device, "accumulate_grad_batches": accumulation, **QUIET}
            trainer = L.Trainer(callbacks=[clock, *added], **options)
            loader = DataLoader(batches, batch_size=None, pin_memory=device == "cuda")
            fits.append(threads.submit(trainer.fit, model, loader))
    for fit in fits:
        fit.result()
    return [clock.seconds[WARM_UP_TURNS:] for clock in clocks]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cpu")
    parser.add_argument("--turns", type=int, default=150)
    options = parser.parse_args()
    start(options.device)
    keep_freed_memory()
    torch.manual_seed(0)
    layers, width, *shape = SIZES[options.device]
    batches, rows = make_batches((WARM_UP_TURNS + options.turns + 1) * BATCHES_A_TURN, *shape), []
    for accumulation in (1, 4):
        for tells_count in (False, True):
            times = side_by_side(options.device, batches, accumulation, tells_count)
            low, middle, high = statistics.quantiles(b / a - 1 for a, b in zip(*times))
            count = '`"sample_size"`' if tells_count else '`"labels"`'
            medians = [show_time(statistics.median(seconds)) for seconds in times]
            spread = f"{low:+.1%} to {high:+.1%}"
            rows.append([accumulation, count, *medians, f"{middle:+.1%}", spread])
    title = f"A batch of {shape[0]} x {shape[1]} tokens through {layers} layers of width {width}"
    header = ["Accumulation", "Count", "Lightning", "With ExactLoss", "Added", "Quartiles"]
    print_table(title, header, rows)


if __name__ == "__main__":
    main()
