"""What is collected comes back as it was, from memory, from the disk and in tables."""

import csv
import errno
import json
import os
import re
import tracemalloc
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_devmove import BinaryTask, MulticlassTask, PredictionCollector, RegressionTask
from lightning_devmove.predictions import stores

from .helpers import make_trainer
from .models import ASSAYS, Net, chunks, loader
from .processes import run_ranks
from .test_collector import BATCH, OUTPUTS, ROWS, Embedding, check_all_rows, same
from .test_multitask import Small, as_loader

HASHES = [2**63 + 1, 2**63 + 2, 7, 2**53 + 1, 2**64 - 1]


def keep(values, uids=None, output_dir=None, size=2, **options):
    """Predict row n as n, and keep `values[n]` beside it."""
    uids = range(len(values)) if uids is None else uids
    batches = [
        {
            "y": torch.tensor(some).float(),
            "id": [uids[n] for n in some],
            "kept": [values[n] for n in some],
        }
        for some in chunks(range(len(values)), size)
    ]
    model = Small([RegressionTask("y")], lambda _, batch: batch)
    model.uid, collector = "id", PredictionCollector(output_dir, keep="kept", **options)
    make_trainer(callbacks=[collector]).predict(model, iter(batches))
    return collector


def plain(values):
    return [value.tolist() if torch.is_tensor(value) else value for value in values]


TEXT = st.text(st.characters(codec="utf-8"), max_size=4)
UNSIGNED = st.integers(0, 2**64 - 1) | st.sampled_from(HASHES)
SIGNED = st.integers(-(2**63), 2**63 - 1)
ITEMS = [TEXT, UNSIGNED, SIGNED, st.binary(max_size=2), st.none() | SIGNED, st.none() | TEXT]


@settings(max_examples=80)
@given(st.data(), st.integers(1, 3), st.sampled_from([None, 0, 10**6]))
def test_uids_and_kept_values_come_back_intact(data, size, bound):
    uid, item = data.draw(st.sampled_from(ITEMS[:3])), data.draw(st.sampled_from(ITEMS))
    uids = data.draw(st.lists(uid, min_size=1, max_size=7, unique=True))
    row = st.lists(item, max_size=3) if data.draw(st.booleans()) else item
    values = [data.draw(row) for _ in uids]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stores, "MOST_PENDING_BYTES", bound)
        collector = keep(values, uids, None if bound is None else "out", size)
    found, wide = collector.results["kept"], collector.to_wide_pandas()
    assert (found.uids, plain(found.values)) == (uids, values)
    for cell, value in zip(wide["kept"].tolist(), values):
        assert pd.isna(cell) if value is None else cell == value
    assert wide.index.tolist() == uids and wide["y"].tolist() == list(range(len(uids)))
    assert collector.to_pandas()["uid"].tolist() == uids * 2


@pytest.mark.parametrize("output_dir", [None, "out"])
def test_hashes_survive_sorting_and_both_tables(output_dir):
    collector = keep(HASHES, HASHES, output_dir, order="uid")
    assert collector.results["y"].uids == sorted(HASHES)
    assert collector.to_pandas()["value"].tolist()[5:] == sorted(HASHES)
    lines = [f"{uid},{float(HASHES.index(uid))},{uid}" for uid in sorted(HASHES)]
    assert collector.to_wide_pandas().to_csv().splitlines() == ["uid,y,kept", *lines]


def test_what_cannot_be_kept_whole_is_refused():
    with pytest.raises(ValueError, match=r"'uid' column of 'y'.*Make strings"):
        keep([0], [2**70], "out")
    with pytest.raises(ValueError, match="all single values or all lists"):
        keep(["a", ["b", "c"]])
    model = Small([RegressionTask("y")], lambda _, batch: batch)
    model.uid, batch = "id", {"y": torch.zeros(2), "id": torch.tensor([2.0**24, 2.0**24 + 1])}
    with pytest.raises(ValueError, match="float32, which rounds ids"):
        make_trainer(callbacks=[PredictionCollector()]).predict(model, as_loader(batch))


@pytest.mark.parametrize("wrap", [str, lambda text: [text]], ids=["strings", "lists"])
def test_long_strings_count_towards_the_memory_bound(wrap, monkeypatch):
    monkeypatch.setattr(stores, "MOST_PENDING_BYTES", 1 << 20)

    def text(n):
        return wrap(f"{n:05d}" * 20_000)

    model = Small([RegressionTask("y")], lambda _, n: {"text": [text(int(n))]})
    collector = PredictionCollector("out", keep="text")
    trainer = make_trainer(callbacks=[collector])
    trainer.predict(model, loader(range(1), 1))  # for its imports
    tracemalloc.start()
    trainer.predict(model, loader(range(150), 1), return_predictions=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20
    assert collector.results["text"].values == [text(n) for n in range(150)]


def test_many_tasks_share_few_files(monkeypatch):
    monkeypatch.setattr(stores, "MOST_PENDING_BYTES", 400_000)
    x, names = torch.randn(400, 50), [f"t{n}" for n in range(50)]
    model = Small([BinaryTask(name) for name in names], lambda _, x: dict(zip(names, x.T)))
    make_trainer(callbacks=[PredictionCollector("out")]).predict(model, loader(x, 8))
    assert 1 < len(list(Path("out").rglob("*.parquet"))) <= 4
    wide = PredictionCollector.load("out").to_wide_pandas()
    np.testing.assert_allclose(wide[names], x.sigmoid(), rtol=1e-6)


@pytest.mark.parametrize("output_dir", [None, "out"])
def test_predictions_without_probabilities(output_dir):
    collector = PredictionCollector(output_dir, probs=False)
    trainer = make_trainer(callbacks=[collector])
    trainer.test(Net(), loader(ROWS, 4), verbose=False)
    known = ~BATCH["y"][:, 1].isnan()
    same(collector.results["tox/b"].preds, (OUTPUTS["tox"][known, 1] > 0).long())
    assert all(found.probs is None for found in collector.results.values())
    trainer.predict(Net(), loader(ROWS, 4))
    same(collector.results["tags"].preds, OUTPUTS["tags"].argmax(-1))
    assert "prob" not in collector.to_pandas()
    assert collector.to_wide_pandas()["tox/a"].tolist() == (OUTPUTS["tox"][:, 0] > 0).tolist()


def predict_without_renaming(folder, leaves_target):
    def refuse(path, target):
        if leaves_target:
            target.mkdir()
        raise OSError(errno.ENOSYS, "Function not implemented")

    Path.rename = refuse
    collector = PredictionCollector(folder, keep="embedding")
    trainer = make_trainer(callbacks=[collector], strategy="ddp", devices=2)
    with pytest.raises(OSError, match="could not be renamed") as caught:
        trainer.predict(Embedding(), loader(ROWS, 4))
    return str(caught.value)


@pytest.mark.parametrize("leaves_target", [False, True])
def test_a_failed_rename_keeps_the_results_and_tells_every_rank(leaves_target, tmp_path):
    first, second = run_ranks(2, predict_without_renaming, tmp_path, leaves_target, timeout=60)
    assert first == second and ("Move back" in first) == leaves_target
    check_all_rows(PredictionCollector.load(re.search(r"load\('(.*)'\)", first)[1]))


def test_files_that_were_written_outlive_a_failure(monkeypatch):
    class Failing(L.Callback):
        def on_predict_epoch_end(self, *_):
            raise KeyError("late")

    monkeypatch.setattr(stores, "MOST_PENDING_BYTES", 0)
    model = Small([RegressionTask("y")], lambda _, x: x)
    trainer = make_trainer(callbacks=[Failing(), PredictionCollector("out")])
    with pytest.raises(KeyError, match="late"):
        trainer.predict(model, loader(torch.arange(5.0), 2))
    (folder,) = Path("out").iterdir()
    assert pd.read_parquet(sorted(folder.iterdir()))["preds"].tolist() == list(range(5))


def test_an_output_dir_that_cannot_be_written_is_found_before_training():
    Path("file").touch()
    trainer = make_trainer(callbacks=[PredictionCollector("file/out")])
    with pytest.raises(OSError, match=r"output_dir must be a folder.*file"):
        trainer.fit(Net(), loader(ROWS, 4), loader(ROWS, 4))
    assert trainer.global_step == 0 and os.listdir() == ["file"]


@pytest.mark.parametrize("output_dir", [None, "out"])
def test_the_wide_table_has_a_line_for_each_uid_and_a_column_for_each_task(output_dir):
    model, collector = Net(), PredictionCollector(output_dir)
    model.uid = "id"
    rows = [row | {"id": 50 - n} for n, row in enumerate(ROWS)]
    make_trainer(callbacks=[collector]).test(model, loader(rows, 4), verbose=False)
    wide, assays = collector.to_wide_pandas(), [f"tox/{name}" for name in ASSAYS]
    assert list(wide) == [*assays, "family", "logp", "tags", "rare"]
    assert wide.index.tolist() == list(range(50, 27, -1))
    np.testing.assert_allclose(wide[assays], OUTPUTS["tox"].sigmoid() + 0 * BATCH["y"])
    labelled = BATCH["y"][~BATCH["y"].isnan().all(1)]
    np.testing.assert_array_equal(collector.to_wide_pandas("golds", "tox"), labelled)
    classes = OUTPUTS["family"].argmax(1).where(BATCH["family"] >= 0, -1)
    assert wide["family"].fillna(-1).tolist() == classes.tolist()


def test_the_wide_table_as_a_csv():
    names = ['N,N-"dimethyl"', "007", "β\nnext"]
    batch = {"name": names, "kind": torch.eye(2)[[1, 0, 1]], "long": torch.ones(3, 2000)}
    model = Small([MulticlassTask("kind", classes=["acid", "base"])], lambda _, batch: batch)
    model.uid, collector = "name", PredictionCollector("out", keep="long")
    make_trainer(callbacks=[collector]).predict(model, [as_loader(batch), as_loader(batch)])
    collector.to_wide_pandas().to_csv("wide.csv")
    with open("wide.csv", newline="", encoding="utf-8") as stream:
        header, *lines = csv.reader(stream)
    assert header == ["loader", "uid", "kind", "long"]
    kinds = list(zip(names, ["base", "acid", "base"]))
    assert lines == [[n, *pair, str([1.0] * 2000)] for n in "01" for pair in kinds]


def test_the_wide_table_refuses_to_merge_different_rows():
    with pytest.raises(ValueError, match="several rows with the uid 'a'"):
        keep([1, 2, 3], ["a", "b", "a"]).to_wide_pandas()
    batch = {"y": torch.zeros(2), "atoms": torch.zeros(3), "atom": torch.arange(3)}
    model = Small([RegressionTask("y"), RegressionTask("atoms", uid="atom")], lambda _, b: b)
    collector = PredictionCollector()
    make_trainer(callbacks=[collector]).predict(model, as_loader(batch))
    with pytest.raises(ValueError, match="different uids: choose some with names="):
        collector.to_wide_pandas()
    with pytest.raises(ValueError, match="'y' has no golds"):
        collector.to_wide_pandas("golds", "y")
    assert collector.to_wide_pandas(names="atoms").index.tolist() == [0, 1, 2]


@pytest.mark.parametrize("shapes", [[(1001,)] * 2, [(3,), (1001,)], [(40, 30)] * 2])
def test_a_long_array_is_whole_in_the_long_tables_csv(shapes):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) for shape in shapes]
    table = keep(values).to_pandas()
    table.to_csv("long.csv")
    assert json.loads(pd.read_csv("long.csv")["value"].iloc[-1]) == values[-1].tolist()
    cell = table["value"].iloc[-1]
    assert isinstance(cell, np.ndarray)
    assert type(cell.max()) is np.float32
    assert type(cell * 2) is np.ndarray
