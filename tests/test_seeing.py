"""describe_batch and TransferMonitor."""

import time
from collections import defaultdict

import lightning as L
import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import default_collate
from torch_geometric.data import Batch, HeteroData

from lightning_devmove import BatchTransfer, TransferMonitor, describe_batch
from lightning_devmove.trainer import monitor_summary

from . import simulated_device as sim
from .containers import KINDS, Holder
from .helpers import make_trainer
from .models import Net, loader, make_rows
from .test_simulated_device import Steps, run
from .test_trainer_transfer import Plain


def line_of(path, description):
    return next(line for line in description.splitlines() if line.split()[0] == path)


def test_a_description_shows_each_tensor_and_what_would_happen_to_it():
    batch = {
        "x": torch.ones(4, 256),
        "target": torch.ones(4),
        "meta": {"lengths": torch.arange(4), "big": torch.tensor([1e6])},
        "names": list("abcd"),
        "hidden": [Holder(None, Holder(torch.ones(1), None))],
    }
    text = describe_batch(
        batch, "meta", dtype=torch.half, keep_dtype="target", keep_on_host="**.lengths"
    )
    shown = " ".join(line_of("x", text).split())
    assert shown == "x [4, 256] float32 cpu 4 KiB cast to float16, to meta"
    assert line_of("target", text).endswith("dtype kept, to meta")
    assert line_of("meta.lengths", text).endswith("kept on host")
    assert "OVERFLOWS (1e+06)" in line_of("meta.big", text)
    assert line_of("names", text).endswith("list of 4")
    assert line_of("hidden.0", text).endswith("NOT MOVED: tensors at .b")


def test_a_wrappers_book_keeping_does_not_hide_the_users_tensor():
    graph = HeteroData()
    graph["paper"].x = torch.ones(3, 4)
    assert "[6, 4]" in line_of("paper.x", describe_batch(Batch.from_data_list([graph, graph])))


def test_a_long_batch_is_cut_short_but_its_problems_are_not():
    batch = {f"f{n}": torch.ones(2) for n in range(617)} | {"last": Holder(torch.ones(1), None)}
    text = describe_batch(batch)
    assert len(text.splitlines()) < 25 and "NOT MOVED" in text and "617 tensors" in text


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "namedtuple by index"])
def test_the_paths_shown_are_the_ones_that_users_write(kind):
    make, paths, _ = KINDS[kind]
    text = describe_batch(make(torch.rand(2, 3), torch.rand(2, 3)))
    assert all("[2, 3]" in line_of(path, text) for path in paths) and "NOT MOVED" not in text


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_monitor_blames_a_slow_loader(accumulation, capsys, monkeypatch):
    monkeypatch.setattr(monitor_summary, "_usable_cores", lambda: 8)

    def slow(rows):
        time.sleep(0.1)
        return default_collate(rows)

    rows, monitor = make_rows(16), TransferMonitor()
    options = {
        "logger": CSVLogger("."),
        "log_every_n_steps": 1,
        "accumulate_grad_batches": accumulation,
    }
    trainer = make_trainer(callbacks=[monitor], **options)
    trainer.fit(Net(), loader(rows, 4, collate_fn=slow))
    log = pd.read_csv(f"{trainer.logger.log_dir}/metrics.csv").filter(like="transfer/").dropna()
    batch = default_collate(rows)
    assert len(log) == 4 // accumulation and (log["transfer/wait_seconds"] >= 0.1).all()
    assert (log["transfer/bytes_per_batch"] == sum(t.nbytes for t in batch.values()) / 4).all()
    assert (log["transfer/rows_per_second"] <= 40).all()
    labels = [batch[key] for key in ("y", "family", "logp", "tags", "rare")]
    assert monitor.totals["labels"] == sum(((y == y) & (y != -100)).sum() for y in labels)
    assert "more workers" in capsys.readouterr().out
    assert "batch_to_device" not in vars(trainer.strategy)


@pytest.mark.parametrize(
    ("wait", "workers", "cores", "packs", "advice"),
    [
        (
            0.01,
            0,
            8,
            False,
            "Computing takes most of the time. Quicker data would save 33% at most",
        ),
        (0.1, 0, 8, False, "more workers"),
        (0.1, 1, 8, False, "BatchTransfer(), with which small tensors leave a worker in one piece"),
        (0.1, 1, 8, True, "more workers"),
        (0.1, 1, 2, True, "No core is left"),
    ],
)
def test_the_monitor_advises_only_what_would_help(wait, workers, cores, packs, advice, monkeypatch):
    monkeypatch.setattr(monitor_summary, "_usable_cores", lambda: cores)
    totals = {"batches": 1, "wait": wait, "move": 0, "compute": 0.02, "bytes": 99, "tensors": 9}
    said = []

    class Asking(L.Callback):
        def on_train_end(self, trainer, module):
            said.append(monitor_summary.summarise(defaultdict(float, totals), trainer))

    model, data = Plain(), loader(make_rows(1), 1, num_workers=workers)
    make_trainer(callbacks=[Asking(), *[BatchTransfer()] * packs]).fit(model, data, data)
    assert advice in said[0]


def copies_seen():
    found = []
    for callbacks in ([], [BatchTransfer()]):
        monitor, steps = TransferMonitor(summary=False), Steps()
        trainer = make_trainer(callbacks=[*callbacks, monitor, steps], **sim.trainer_options())
        trainer.fit(Plain(), loader([{number: torch.ones(2) for number in range(24)}] * 12, 4))
        events = steps.events[-1]
        found.append((monitor.totals["copies"] / 3, events["copies"], events["syncs"]))
    return found


def test_the_monitor_counts_the_devices_own_copies_and_adds_no_sync():
    assert run(copies_seen) == [(24, 24, 0), (1, 1, 0)]
