"""Every prediction is under its own row's id, or the collector asks for `uid`."""

import os
import random
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import BatchSizeFinder
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    default_collate,
    get_worker_info,
)

from lightning_devmove import PackedCollate, PredictionCollector, RegressionTask, TaskCollator

from .helpers import make_trainer
from .models import chunks, loader
from .processes import run_ranks
from .test_collector import ROWS, Embedding, check_labelled
from .test_multitask import Small

TASK = RegressionTask("y")
LENGTHS = [3, 1, 4, 2, 5, 2, 6, 1, 3, 3, 2]
ASKS = "set the module's `uid`"


def sequences(lengths):
    """Every value of row n is n + 1, so a prediction shows which row it is of."""
    return [{"x": torch.full((length,), n + 1.0)} for n, length in enumerate(lengths)]


def largest(_, batch):
    return batch["x"].amax(1).round() - 1


def pad(rows, **options):
    return {"x": pad_sequence([row["x"] for row in rows], batch_first=True, **options)}


def sort_and_pad(rows):
    return pad(sorted(rows, key=lambda row: -len(row["x"])))


def run(data, forward=largest, stage="predict", uid=None, model=None, **options):
    model, collector = model or Small([TASK], forward), PredictionCollector()
    model.uid = uid
    getattr(make_trainer(callbacks=[collector], **options), stage)(model, data)
    return collector.results.get("y")


def check_rows(found, count):
    assert found.uids == found.preds.tolist() == list(range(count))


def noisy(rows):
    x = pad(rows)["x"]
    return {"x": x + torch.rand(x.shape) / 9 + random.random() / 9 + np.random.rand() / 9}


def with_random_flags(rows):
    """How many numbers are drawn before the flags depends on the padding."""
    return noisy(rows) | {"flags": torch.rand(len(rows)) < 0.5}


def with_extras(rows):
    """Fields that do not follow the rows, beside one that does."""
    batch, count = pad(rows), len(rows)
    lengths = torch.tensor([len(row["x"]) for row in rows])
    return batch | {"sorted": lengths.sort()[0], "n": torch.arange(count), "eye": torch.eye(count)}


def with_the_way_back(rows):
    order = torch.tensor([-len(row["x"]) for row in rows]).argsort(stable=True)
    return sort_and_pad(rows) | {"unsort": order.argsort()}


def packed(rows):
    return {"x": pack_sequence([row["x"] for row in rows], enforce_sorted=False)}


class Plain:
    def __init__(self, x):
        self.x = x


KEEPING = {
    "plain object": (lambda rows: Plain(pad(rows)["x"]), lambda _, b: b.x.amax(1) - 1),
    "pad": (pad, largest),
    "lambda": (lambda rows: pad(rows), largest),
    "packed collate": (PackedCollate(pad), largest),
    "task collator": (TaskCollator([TASK]), largest),
    "noisy": (noisy, largest),
    "flags": (with_random_flags, largest),
    "extras": (with_extras, largest),
    "pops": (lambda rows: pad([{"x": row.pop("x")} for row in rows]), largest),
    "edits": (lambda rows: pad([{"x": row["x"].mul_(2) / 2} for row in rows]), largest),
    "time first": (lambda rows: pad(rows)["x"].T, lambda _, x: x.amax(0) - 1),
    "list": (lambda rows: rows, lambda _, rows: torch.stack([r["x"][0] for r in rows]) - 1),
    "packed": (packed, lambda _, b: pad_packed_sequence(b["x"])[0].amax(0) - 1),
}
REORDERING = {
    "sorts": sort_and_pad,
    "reverses": lambda rows: pad(rows[::-1]),
    "shuffles": lambda rows: pad(random.sample(rows, len(rows))),
    "in place": lambda rows: rows.sort(key=lambda row: len(row["x"])) or pad(rows),
    "plain object": lambda rows: Plain(sort_and_pad(rows)["x"]),
    "way back": with_the_way_back,
    "time first": lambda rows: {"x": sort_and_pad(rows)["x"].T},
    "noisy": lambda rows: noisy(sorted(rows, key=lambda row: len(row["x"]))),
    "packed collate": PackedCollate(sort_and_pad),
}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("kind", KEEPING)
@pytest.mark.filterwarnings("ignore:The Plain at the top")
def test_collate_functions_that_keep_the_order_need_no_uid(kind, size):
    collate, forward = KEEPING[kind]
    check_rows(run(loader(sequences(LENGTHS), size, collate_fn=collate), forward), len(LENGTHS))


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("kind", REORDERING)
def test_collate_functions_that_reorder_are_refused_without_uid(kind, size):
    data = loader(sequences(LENGTHS), size, collate_fn=REORDERING[kind])
    with pytest.raises(ValueError, match=f"collate function reorders.*{ASKS}"):
        run(data, lambda _, batch: torch.zeros(size))


def test_the_check_works_in_workers_and_on_lists_that_a_data_set_has_batched():
    rows = sequences(LENGTHS)
    for make in (partial(loader, rows, 4, num_workers=1), partial(loader, chunks(rows, 4), None)):
        check_rows(run(make(collate_fn=pad)), len(rows))
        with pytest.raises(ValueError, match="collate function reorders"):
            run(make(collate_fn=sort_and_pad))


@pytest.mark.parametrize("start", [[6, 5, 4, 3], [6] * 40], ids=["sorted", "tied"])
@pytest.mark.parametrize("padded", [False, True])
def test_a_sort_is_found_though_the_first_batches_do_not_show_it(start, padded):
    rows, collate = sequences([*start, 1, 2, 3, 4]), sort_and_pad
    if padded:
        rows = [{"x": torch.full((6,), row["x"][0]), "n": len(row["x"])} for row in rows]

        def collate(rows):
            return default_collate(sorted(rows, key=lambda row: -row["n"]))

    with pytest.raises(ValueError, match=ASKS):
        run(loader(rows, 4, collate_fn=collate))


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=40),
    st.integers(1, 5),
    st.sampled_from([pad, with_random_flags, with_extras, sort_and_pad, with_the_way_back]),
)
def test_ids_are_right_or_asked_for(lengths, size, collate):
    try:
        found = run(loader(sequences(lengths), size, collate_fn=collate))
    except ValueError as error:
        assert ASKS in str(error) and collate in (sort_and_pad, with_the_way_back)
    else:
        check_rows(found, len(lengths))


def test_the_check_disturbs_no_generator_and_calls_few_times():
    def make():
        own, calls = np.random.default_rng(0), []

        def collate(rows):
            calls.append(len(rows))
            drawn = own.random() + np.random.normal() + random.random() + torch.rand(len(rows))
            return pad(rows) | {"drawn": drawn}

        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        return loader(sequences([2] * 300), 3, collate_fn=collate), calls

    expected = torch.cat([batch["drawn"] for batch in make()[0]])
    model = Small([TASK], lambda _, batch: batch["drawn"])
    data, calls = make()
    assert torch.equal(run(data, model=model).preds, expected)
    assert len(calls) <= 115


def test_a_tokenizer_and_graphs_need_no_uid():
    from tokenizers import Tokenizer, models
    from torch_geometric.data import Batch, Data
    from torch_geometric.loader import DataLoader as GraphLoader
    from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"pad": 0}, "pad"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
    tokenizer.padding_side = "left"
    rows = [{"input_ids": [n + 1] * length} for n, length in enumerate(LENGTHS)]
    for collate in (
        partial(tokenizer.pad, return_tensors="pt"),
        DataCollatorWithPadding(tokenizer),
    ):
        found = run(loader(rows, 4, collate_fn=collate), lambda _, b: b["input_ids"][:, -1] - 1.0)
        check_rows(found, len(rows))
    graphs = [Data(x=row["x"][:, None]) for row in sequences(LENGTHS)]

    def first_nodes(_, batch):
        return batch.x[batch.ptr[:-1], 0] - 1

    def by_size(graphs):
        return Batch.from_data_list(sorted(graphs, key=lambda graph: graph.num_nodes))

    for data in (GraphLoader(graphs, 4), loader(graphs, 4, collate_fn=Batch.from_data_list)):
        check_rows(run(data, first_nodes), len(graphs))
    tied = [Data(x=row["x"][:, None]) for row in sequences([2, 2, 1, 2])]
    for some in (graphs, tied):
        with pytest.raises(ValueError, match=ASKS):
            run(loader(some, 4, collate_fn=by_size), first_nodes)


def test_a_list_of_rows_that_are_as_wide_as_the_batch_is_long():
    data = loader(list(torch.eye(4)), 4, collate_fn=lambda rows: {"x": rows})
    check_rows(run(data, lambda _, batch: torch.stack(batch["x"]).argmax(1).float()), 4)


def numbered(count=23):
    """Rows 4 to 7 have no label."""
    labels = [torch.nan if 4 <= n < 8 else float(n) for n in range(count)]
    return [{"id": n, "x": torch.tensor([n + 1.0]), "y": y} for n, y in enumerate(labels)]


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_after_batch_transfer", "step"])
def test_hooks_and_steps_that_reorder_are_refused_without_uid(hook):
    def flip(batch, *_):
        return {key: values.flip(0) for key, values in batch.items()}

    def model(change):
        module = Small([TASK], largest)
        if hook == "step":
            module.test_step = lambda b, *_: module.gather_losses(module(b := change(b)), b).loss
        else:
            setattr(module, hook, change)
        return module

    data = loader(numbered(4), 4)
    with pytest.raises(ValueError, match=f"hook or the step.*{ASKS}"):
        run(data, stage="test", model=model(flip))
    found = run(data, stage="test", model=model(flip), uid="id")
    assert found.uids == found.preds.tolist()
    check_rows(run(data, stage="test", model=model(lambda b, *_: b | {"x": b["x"] + 0.1})), 4)


class Rows(IterableDataset):
    def __init__(self, rows, is_split=False):
        self.rows, self.is_split = rows, is_split

    def __iter__(self):
        worker = get_worker_info()
        share = slice(worker.id, None, worker.num_workers) if self.is_split else slice(None)
        return iter(self.rows[share])


def test_batches_without_labels_take_up_their_numbers():
    rows = numbered()
    ready = [default_collate(some) for some in chunks(rows, 4)]
    unlabelled = [{"x": b["x"]} if b["y"].isnan().all() else b for b in ready]
    for data in (loader(Rows(rows), 4), loader(ready, None), iter(unlabelled)):
        found = run(data, stage="test")
        assert found.uids == found.golds.tolist() == [n for n in range(23) if not 4 <= n < 8]


def test_arrival_numbers_do_not_pose_as_indices():
    rows = numbered()
    ready = [default_collate(some) for some in chunks(rows, 4)]

    def dropping(some):
        return default_collate([row for row in some if row["id"] != 1])

    for data in (
        loader(Rows(rows, is_split=True), 4, num_workers=2),
        loader(Rows(rows), 4, num_workers=2),
        loader(rows, 4, num_workers=2, in_order=False),
        loader(ready, None, sampler=[5, 0, 3, 1, 2, 4]),
        loader(Rows(rows), 4, collate_fn=dropping),
    ):
        with pytest.raises(ValueError, match=ASKS):
            run(data)
        found = run(data, uid="id")
        assert found.uids == found.preds.tolist()
        assert sorted(found.uids) == [n for n in range(23) if n != 1 or data.collate_fn != dropping]


def collect_on_two_ranks():
    rank, rows = int(os.environ["LOCAL_RANK"]), numbered()
    on_ranks, found = partial(run, strategy="ddp", devices=2), []
    for data in (
        DataLoader([default_collate(some) for some in chunks(rows, 5)], None),
        loader(Rows(rows), 4),
        loader(Rows(rows[rank::2]), 4),
    ):
        with pytest.raises(ValueError, match=ASKS):
            on_ranks(data)
        found += [on_ranks(data, uid="id", stage=stage) for stage in ("predict", "test")]
    if rank == 1:
        on_ranks(loader(Rows(rows), 4), lambda *args: largest(*args) + 1, uid="id")
    else:
        with pytest.warns(UserWarning, match="uid 0 several times"):
            assert len(on_ranks(loader(Rows(rows), 4), uid="id")) == 2 * len(rows)
    return found


def test_ready_batches_and_streams_on_two_ranks():
    found = run_ranks(2, collect_on_two_ranks, timeout=60)[0]
    for predicted, tested in chunks(found, 2):
        check_rows(predicted, 23)
        assert tested.uids == tested.preds.tolist() == [n for n in range(23) if not 4 <= n < 8]


@pytest.mark.parametrize("stage", ["fit", "test"])
def test_the_batch_size_finder_beside_the_collector(stage):
    class Found(Embedding):
        batch_size = 2

        def train_dataloader(self):
            return loader(ROWS, self.batch_size, sampler=range(22, -1, -1))

        val_dataloader = test_dataloader = train_dataloader

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    collector = PredictionCollector(keep=["embedding", "name"])
    getattr(make_trainer(callbacks=[collector, BatchSizeFinder(max_trials=2)]), stage)(Found())
    check_labelled(collector.results)


def refill(rows):
    good = [row for row in rows if row is not None]
    return pad(good + good[: len(rows) - len(good)])


@pytest.mark.parametrize("bad", [0, 1, 2, 29])
def test_a_collate_function_that_refills_its_batch_asks_for_uid(bad):
    rows = sequences([2] * 32)
    check_rows(run(DataLoader(rows, 4, collate_fn=refill)), 32)
    rows[bad] = None
    with pytest.raises(ValueError, match=ASKS):
        run(DataLoader(rows, 4, collate_fn=refill))


def test_a_wrapper_that_hides_a_sampler_asks_for_uid():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __iter__(self):
            return iter(self.inner)

    with pytest.raises(ValueError, match=ASKS):
        run(Wrapper(DataLoader(sequences([2] * 8), 4, shuffle=True)))


@pytest.mark.parametrize("keys", [("mask", "x", "y"), ("y",)])
def test_a_step_that_reorders_is_seen_beside_a_constant_and_in_part_of_the_batch(keys):
    class Flipping(Small):
        def test_step(self, batch):
            self.gather_losses(batch["y"].flip(0), {key: batch[key].flip(0) for key in keys})

    rows = [{"mask": torch.ones(2), "x": torch.full((2,), n), "y": float(n)} for n in range(8)]
    with pytest.raises(ValueError, match=ASKS):
        run(DataLoader(rows, 4), stage="test", model=Flipping([TASK], None))


def collect_what_each_rank_loads():
    rank, options = int(os.environ["LOCAL_RANK"]), {"strategy": "ddp", "devices": 2}
    rows = [row | {"id": f"patient {n // 4}"} for n, row in enumerate(sequences([2] * 16))]
    own = options | {"use_distributed_sampler": False}
    shards, whole = (run(DataLoader(part, 2), uid="id", **own) for part in (rows[rank::2], rows))
    sampler = SubsetRandomSampler(range(16), torch.Generator().manual_seed(rank))
    with pytest.raises(RuntimeError, match="shuffle differently"):
        run(DataLoader(rows, 2, sampler=sampler), **options)
    if rank:
        return run(DataLoader(rows, 2), **own)
    with pytest.warns(UserWarning, match="occurs once for each"):
        run(DataLoader(rows, 2), **own)
    assert sorted(shards.preds.tolist()) == whole.preds.tolist() == list(range(16))


def test_ranks_that_load_for_themselves_lose_no_row_and_repeat_none_unsaid():
    run_ranks(2, collect_what_each_rank_loads)


def test_a_task_may_name_the_modules_own_uid_and_float_uids_are_exact_or_refused():
    def collect(ids):
        rows = [{"x": torch.ones(1), "id": one} for one in ids]
        tasks = [TASK, RegressionTask("z", output="y", uid="id")]
        model, collector = Small(tasks, largest), PredictionCollector()
        model.uid = "id"
        data = DataLoader(
            rows, 2, collate_fn=lambda some: pad(some) | {"id": [r["id"] for r in some]}
        )
        make_trainer(callbacks=[collector]).predict(model, data)
        return collector.to_wide_pandas().index.tolist()

    assert collect([2**60 + 1, 0.0]) == [2**60 + 1, 0]
    with pytest.raises(ValueError, match="exact ids"):
        collect([float(2**60), 0])


def test_tensors_within_a_kept_output_are_copied():
    buffer, collector = torch.zeros(2), PredictionCollector(keep="boxes")

    def forward(model, batch):
        return {"boxes": [{"corner": buffer.fill_(batch["x"][0, 0])}]}

    make_trainer(callbacks=[collector]).predict(
        Small([TASK], forward), loader(sequences([1, 1]), 1)
    )
    assert [row["corner"][0] for row in collector.results["boxes"].values] == [1, 2]
