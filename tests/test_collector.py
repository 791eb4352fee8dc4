import json
import os
import pickle
import signal
from pathlib import Path

import lightning as L
import pandas as pd
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DistributedSampler, default_collate

from lightning_devmove import BinaryTask, MulticlassTask, PredictionCollector, RegressionTask
from lightning_devmove.predictions import stores

from .helpers import ROOT, make_trainer
from .models import ASSAYS, Body, Net, loader, make_rows
from .processes import run_ranks
from .test_exact_gradient import Stream, reversed_collate
from .test_multitask import Small, as_loader

ROWS = make_rows(23)
BATCH = default_collate(ROWS)
with torch.no_grad():
    OUTPUTS = Body()(BATCH["x"])


class Embedding(Net):
    def forward(self, batch):
        names = [f"row {number}" for number in batch["id"].tolist()]
        return super().forward(batch) | {"embedding": batch["x"] * 2, "name": names}


def same(found, expected):
    torch.testing.assert_close(list(found), list(expected), equal_nan=True)


def check_labelled(results, first_uid=0):
    def uids(known):
        return (known.nonzero()[:, 0] + first_uid).tolist()

    for column, name in enumerate(ASSAYS):
        found, known = results[f"tox/{name}"], ~BATCH["y"][:, column].isnan()
        assert found.uids == uids(known)
        same(found.probs, OUTPUTS["tox"][known, column].sigmoid())
        same(found.preds, (OUTPUTS["tox"][known, column] > 0).long())
        same(found.golds, BATCH["y"][known, column])
    same(results["tox"].golds, BATCH["y"][~BATCH["y"].isnan().all(1)])
    found, known = results["family"], BATCH["family"] >= 0
    assert found.uids == uids(known)
    same(found.probs, OUTPUTS["family"][known].softmax(-1))
    same(found.preds, OUTPUTS["family"][known].argmax(-1))
    found, known = results["tags"], BATCH["tags"] >= 0
    assert found.uids == uids(known.any(1))
    rows = known.any(1).nonzero()[:, 0]
    same(found.probs, [OUTPUTS["tags"][row, known[row]].softmax(-1) for row in rows])
    same(found.golds, [BATCH["tags"][row, known[row]] for row in rows])
    same(found.positions, [known[row].nonzero()[:, 0] for row in rows])
    same(results["embedding"].values, BATCH["x"] * 2)
    assert results["name"].values == [f"row {1000 + row}" for row in range(23)]


def check_all_rows(results, first_uid=0):
    assert results["tox/b"].uids == list(range(first_uid, first_uid + 23))
    same(results["tox/b"].probs, OUTPUTS["tox"][:, 1].sigmoid())
    same(results["logp"].preds, OUTPUTS["logp"][:, 0])
    same(results["tags"].preds, OUTPUTS["tags"].argmax(-1))
    same(results["embedding"].values, BATCH["x"] * 2)
    assert results["family"].golds is None


def collect(make_loader, output_dir=None, uid=None, order="dataset", **options):
    collector = PredictionCollector(output_dir, keep=["embedding", "name"], order=order)
    model, trainer = Embedding(skips_idle=True), make_trainer(callbacks=[collector], **options)
    model.uid = uid
    trainer.test(model, make_loader(), verbose=False)
    labelled = collector.results
    trainer.predict(model, make_loader())
    if trainer.is_global_zero or output_dir:
        check_labelled(labelled, 1000 if uid else 0)
        check_all_rows(collector.results, 1000 if uid else 0)
    return collector


LOADERS = {
    "plain": lambda: loader(ROWS, 4),
    "sorted": lambda: loader(ROWS, 4, sampler=BATCH["w"].argsort().tolist()),
    "shuffled": lambda: loader(ROWS, 4, shuffle=True),
    "workers": lambda: loader(ROWS, 4, sampler=range(22, -1, -1), num_workers=1),
    "unsized": lambda: loader(Stream(ROWS), 4),
}


@pytest.mark.filterwarnings("ignore:.*shuffling enabled")
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("output_dir", [None, "out"])
def test_rows_come_once_and_in_the_data_sets_order(kind, output_dir, monkeypatch):
    monkeypatch.setattr(stores, "MOST_PENDING_BYTES", 20_000)
    collect(LOADERS[kind], output_dir)


def test_a_collate_function_that_reorders_needs_the_uid():
    collect(lambda: loader(ROWS, 4, collate_fn=reversed_collate), uid="id", order="uid")
    dropping = loader(ROWS, 4, collate_fn=lambda rows: default_collate(rows[1:]))
    with pytest.raises(ValueError, match=r"4 rows. Found 3.*order='uid'"):
        make_trainer(callbacks=[PredictionCollector()]).predict(Net(), dropping)


def collect_on_ranks(ranks, folder):
    options = {"strategy": "ddp", "devices": ranks}
    for kind in ("plain", "sorted"):
        collect(LOADERS[kind], **options)
    collect(LOADERS["plain"], folder, **options)
    collect(lambda: loader(ROWS, 5, collate_fn=reversed_collate), None, "id", "uid", **options)
    rank = int(os.environ["LOCAL_RANK"])
    collect(lambda: loader(ROWS, 4, sampler=DistributedSampler(ROWS, ranks, rank)), **options)


@pytest.mark.parametrize("ranks", [2, 3])
def test_rank_zero_has_every_row_once(ranks, tmp_path):
    run_ranks(ranks, collect_on_ranks, ranks, tmp_path)
    check_labelled(PredictionCollector.load(tmp_path, "test"))
    check_all_rows(PredictionCollector.load(tmp_path))


@pytest.mark.parametrize("output_dir", [None, "out"])
def test_sequences_with_columns_string_uids_and_half_precision(output_dir):
    rows = [{"name": f"s{n}", "y": torch.rand(n, 2).round()} for n in (1, 2, 4, 3)]
    rows[2]["y"][:, 0] = rows[3]["y"][1, 0] = torch.nan

    def collate(rows):
        label = pad_sequence([row["y"] for row in rows], True, torch.nan)
        return {"name": [row["name"] for row in rows], "y": label, "x": label.nan_to_num() - 0.5}

    model = Small([BinaryTask("../y", label="y", columns=["p", "q"])], lambda _, batch: batch["x"])
    model.uid, collector = "name", PredictionCollector(output_dir)
    trainer = make_trainer(callbacks=[collector], precision="bf16-true")
    trainer.validate(model, loader(rows, 2, collate_fn=collate))
    found = collector.results["../y/p"]
    assert found.uids == ["s1", "s2", "s3"] and found.positions[2].tolist() == [0, 2]
    same(found.golds, [rows[0]["y"][:, 0], rows[1]["y"][:, 0], rows[3]["y"][::2, 0]])
    same(found.probs, [(gold - 0.5).sigmoid() for gold in found.golds])
    trainer.predict(model, loader(rows, 2, collate_fn=collate))
    assert [len(row) for row in collector.results["../y/q"].probs] == [2, 2, 4, 4]
    assert os.listdir() == ([output_dir] if output_dir else [])


def test_a_trailing_one_is_not_a_sequence():
    collector = PredictionCollector()
    model = Small(
        [RegressionTask("y"), MulticlassTask("z")], lambda _, b: {"y": b["y"], "z": torch.eye(2)}
    )
    batch = {"y": torch.tensor([[1.0], [2.0]]), "z": torch.tensor([[1], [0]])}
    make_trainer(callbacks=[collector]).test(model, as_loader(batch))
    assert collector.results["y"].probs.tolist() == [1, 2]
    assert collector.results["z"].preds.tolist() == [0, 1]


def test_tables_and_several_loaders_in_a_fit():
    collector = PredictionCollector()
    trainer = make_trainer(callbacks=[collector], max_epochs=2, num_sanity_val_steps=1)
    trainer.fit(Net(), loader(ROWS, 4), {"a": loader(ROWS, 4), "b": loader(ROWS[:5], 4)})
    table = collector.to_pandas()
    logp = table[table["task"] == "logp"].groupby("loader")["gold"].agg(list).to_dict()
    assert logp == {
        n: y[~y.isnan()].tolist() for n, y in (("a", BATCH["logp"]), ("b", BATCH["logp"][:5]))
    }
    assert set(table["task"]) == {"tox/a", "tox/b", "tox/c", "family", "logp", "tags", "rare"}
    assert len(pickle.loads(pickle.dumps(collector)).results) == 0


def predict_and_die(folder):
    class Killer(L.Callback):
        def on_predict_batch_end(self, trainer, module, outputs, batch, index):
            if index == 3:
                os.kill(os.getpid(), signal.SIGKILL)

    stores.MOST_PENDING_BYTES = 0
    make_trainer(callbacks=[PredictionCollector(folder), Killer()]).predict(Net(), loader(ROWS, 4))


def test_a_killed_run_looks_unfinished_and_destroys_nothing(tmp_path):
    collect(LOADERS["plain"], tmp_path)
    assert run_ranks(1, predict_and_die, tmp_path, may_fail=True) == ["no result"]  # no error
    (unfinished,) = tmp_path.glob(".*")
    assert list(unfinished.rglob("*.parquet"))
    with pytest.raises(FileNotFoundError, match="no finished"):
        PredictionCollector.load(unfinished)
    check_all_rows(PredictionCollector.load(tmp_path))
    check_labelled(PredictionCollector.load(tmp_path / "0001-test"))


def test_a_failed_run_leaves_neither_files_nor_old_results():
    collector = collect(LOADERS["plain"], "out")
    with pytest.raises(OSError, match="disk is gone"):
        make_trainer(callbacks=[collector]).test(Net(), loader(Stream(ROWS, fails_at=9), 4))
    assert sorted(os.listdir("out")) == ["0001-test", "0002-predict"] and not collector.results


def test_the_files_are_plain_parquet_with_a_format_version():
    collect(LOADERS["plain"], "out")
    files = json.loads(Path("out/0002-predict/manifest.json").read_text())["files"]
    (file,) = [file for file, names in files.items() if "logp" in names]
    lines = pd.read_parquet(f"out/0002-predict/{file}", filters=[("name", "==", "logp")])
    assert lines["probs"].tolist() == pytest.approx(OUTPUTS["logp"][:, 0])
    manifest = Path("out/0002-predict/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match=r"version 2\. Found 99"):
        PredictionCollector.load("out")


@pytest.mark.parametrize("version", [1, 2])
def test_files_of_every_format_version_still_open(version):
    results = PredictionCollector.load(ROOT / "tests" / "stored" / f"predictions-{version}", "test")
    check_labelled(results)
    same(torch.tensor(results.to_wide_pandas("golds")["logp"].tolist()), BATCH["logp"].float())


def collect_own_shards(uid, folder):
    rank, collector = int(os.environ["LOCAL_RANK"]), PredictionCollector(folder)
    model, found = Net(), []
    model.uid = uid
    options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    trainer = make_trainer(callbacks=[collector], **options)
    for run in (trainer.test, trainer.predict):
        run(model, loader(ROWS[rank::2], 4))
        found.append(collector.results["logp"].probs if rank == 0 else None)
    return found


@pytest.mark.parametrize("uid", [None, "id"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_ranks_that_each_load_their_own_shard_lose_no_row(uid, on_disk, tmp_path):
    labelled, predicted = run_ranks(2, collect_own_shards, uid, tmp_path if on_disk else None)[0]
    same(predicted, OUTPUTS["logp"][:, 0])
    same(labelled, OUTPUTS["logp"][~BATCH["logp"].isnan(), 0])
