"""Batches that are fetched before their turn reach it as if they had not been."""

import collections
import copy
import dataclasses
import types

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch.utils.data import default_collate

from .helpers import make_trainer
from .models import Net, assert_same_weights, chunks, loader, make_rows, train_plainly, weights_of

ROWS = make_rows(24)
BATCHES = [default_collate(rows) for rows in chunks(ROWS, 4)]


@dataclasses.dataclass
class Box:
    x: object


class Refilling:
    """Yields new labels each time, and inputs as `how` says, from batch `start` on."""

    def __init__(self, how, start):
        self.how, self.start = how, start

    def __len__(self):
        return len(BATCHES)

    def __iter__(self):
        ring, one_dict = torch.zeros(2, 4, 6).double(), {}
        for index, batch in enumerate(BATCHES):
            how, x = self.how if index >= self.start else "new", batch["x"]
            buffer = ring[index % 2 if how == "ring" else 0]
            if how in ("torch", "ring"):
                x = buffer.copy_(x)
            elif how in ("numpy", "array in a record"):
                np.copyto(buffer.numpy(), x.numpy())
                x = buffer if how == "numpy" else Box(buffer.numpy())
            one_dict.update(batch)
            yield one_dict if how == "one dict" else {**batch, "x": x}


class Unboxing(Net):
    def forward(self, batch):
        return self.body(torch.as_tensor(getattr(batch["x"], "x", batch["x"])))


@pytest.mark.parametrize("how", ["torch", "numpy", "ring", "array in a record", "one dict"])
@pytest.mark.parametrize("start", [0, 3])
def test_a_loader_that_refills_an_input_is_an_error_before_it_is_trained_on(how, start):
    trainer = make_trainer(accumulate_grad_batches=3)
    with pytest.raises(RuntimeError, match="overwritten while it waited"):
        trainer.fit(Unboxing(), Refilling(how, start))
    assert trainer.global_step == start // 3
    model = Unboxing()
    make_trainer().fit(model, Refilling(how, start))
    assert_same_weights(weights_of(model), train_plainly(chunks(ROWS, 4))[0])


def test_a_constant_that_batches_share_and_slices_of_one_tensor_are_fine():
    whole, table = default_collate(ROWS), torch.rand(5, 3).t()
    batches = [
        {k: v[at : at + 4] for k, v in whole.items()} | {"t": table} for at in range(0, 24, 4)
    ]
    model = Net()
    make_trainer(accumulate_grad_batches=3, max_epochs=2).fit(model, loader(batches, None))
    assert_same_weights(weights_of(model), train_plainly(chunks(ROWS, 12) * 2)[0])


KEEPING = {
    "attribute": (lambda m, v: setattr(m, "kept", v), lambda m: m.kept),
    "attribute that the step clears": (
        lambda m, v: setattr(m, "kept", v),
        lambda m: (m.kept, setattr(m, "kept", None))[0],
    ),
    "submodule": (lambda m, v: setattr(m.body.trunk, "kept", v), lambda m: m.body.trunk.kept),
    "buffer": (lambda m, v: setattr(m, "buffer", torch.tensor(v)), lambda m: m.buffer.item()),
    "dict": (lambda m, v: m.table.update(kept=v), lambda m: m.table["kept"]),
    "namespace": (lambda m, v: setattr(m.space, "kept", v), lambda m: m.space.kept),
    "helper": (lambda m, v: setattr(m.box, "x", v), lambda m: m.box.x),
    "nested dict": (
        lambda m, v: m.table["inner"].update(kept=v),
        lambda m: m.table["inner"]["kept"],
    ),
    "list in a dict": (lambda m, v: m.table["log"].append(v), lambda m: m.table["log"][-1]),
    "deque": (lambda m, v: m.table["queue"].append(v), lambda m: m.table["queue"][-1]),
    "history": (lambda m, v: m.items.append(v), lambda m: m.items[-1]),
    "queue": (lambda m, v: m.items.append(v), lambda m: m.items.pop(0)),
    "counter": (lambda m, v: setattr(m, "number", m.number + 4), lambda m: m.number),
}
NOT_REPLAYABLE = {
    "the array 'array' in place": (lambda m, v: m.array.fill(v), lambda m: m.array[0]),
    "the array 'buffer' in": (lambda m, v: m.buffer.data.fill_(v), lambda m: m.buffer.item()),
    "the array 'buffer' in place": (lambda m, v: m.buffer.fill_(v), lambda m: m.buffer.item()),
    "the buffer 'num_batches_tracked'": (lambda m, v: m.norm(torch.rand(3, 2)), lambda m: m.norm),
    "the buffer 'running_mean'": (lambda m, v: m.norm.running_mean.add_(v), lambda m: m.norm),
    "the list 'pair'": (lambda m, v: m.pair.__setitem__(0, v), lambda m: m.pair[0]),
    "other code has assigned 'flag'": (
        lambda m, v: setattr(m, "flag", True),
        lambda m: setattr(m, "flag", False),
    ),
    "other code has assigned 'number'": (
        lambda m, v: setattr(m, "number", m.number + 2),
        lambda m: setattr(m, "number", m.number + 2),
    ),
}


class Keeper(Net):
    def __init__(self, keep, read):
        super().__init__()
        self.keep, self.read, self.seen = keep, read, []
        self.table, self.space, self.items, self.pair = {}, types.SimpleNamespace(), [], [0, 0]
        self.number, self.box, self.array = 996, Box(0), np.zeros(2)
        self.table |= {"inner": {}, "log": [], "queue": collections.deque()}
        self.register_buffer("buffer", torch.tensor(0))
        self.norm = torch.nn.BatchNorm1d(2, affine=False)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.keep(self, batch["id"][0].item())
        return batch

    def training_step(self, batch):
        self.seen.append(self.read(self))
        return super().training_step(batch)


@pytest.mark.parametrize("place", KEEPING)
def test_each_step_sees_what_the_hook_kept_for_its_own_batch(place):
    model = Keeper(*KEEPING[place])
    make_trainer(accumulate_grad_batches=4).fit(model, loader(ROWS, 4))
    assert model.seen == list(range(1000, 1024, 4))
    assert_same_weights(weights_of(model), train_plainly(chunks(ROWS, 16))[0])


def test_validation_within_a_step_neither_shows_its_values_nor_loses_its_counts():
    class Counting(Net):
        rows = 0

        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.size = len(batch["x"])
            self.rows += self.size
            return batch

        def forward(self, batch):
            assert self.size == len(batch["x"])
            return super().forward(batch)

    model, options = Counting(), {"accumulate_grad_batches": 4, "val_check_interval": 5}
    make_trainer(**options, max_epochs=2).fit(model, loader(ROWS, 4), loader(ROWS[:14], 7))
    assert model.rows == 2 * (24 + 14)
    assert_same_weights(weights_of(model), train_plainly(chunks(ROWS, 16) * 2)[0])


@pytest.mark.parametrize("refilled", ["hot", "names"])
@pytest.mark.parametrize("start", [0, 2])
def test_a_sparse_buffer_or_a_list_of_ids_that_is_refilled_is_named(refilled, start):
    hot, names = torch.zeros(32, 30_000), []

    def collate(rows):
        number = rows[0]["id"].item() - 1000
        hot.zero_()[3, number] = 1
        names[:] = [f"row {number}"]
        kept = {"hot": hot, "names": names}[refilled]
        return default_collate(rows) | {
            refilled: kept if number >= 4 * start else copy.deepcopy(kept)
        }

    with pytest.raises(RuntimeError, match=f"'{refilled}' was overwritten"):
        make_trainer(accumulate_grad_batches=2).fit(Net(), loader(ROWS, 4, collate_fn=collate))


class RefillingLate:
    """From the second step on, each step's batches get a new buffer, in which one value changes."""

    def __init__(self, how):
        self.how = how

    def __len__(self):
        return len(BATCHES)

    def __iter__(self):
        for index, batch in enumerate(BATCHES):
            if index % 2 == 0 or index < 2:
                array, tensor = np.zeros(1_000_000, np.float32), torch.zeros(1_000_000)
            yield batch | {"big": self.how(array, tensor, index)}


def written(buffer, index):
    buffer[101 + index] = 1
    return buffer


LATE_REFILLS = {
    "tensor": lambda a, t, i: written(t, i),
    "views at other addresses": lambda a, t, i: written(t, i)[i:],
    "array": lambda a, t, i: written(a, i),
    "array as a tensor": lambda a, t, i: torch.from_numpy(written(a, i)),
    "reversed array": lambda a, t, i: written(a, i)[::-1][i:],
    "tensor through NumPy": lambda a, t, i: (written(t.numpy(), i), t)[1],
    "tensor, and then its clone": lambda a, t, i: written(t, i).clone() if i % 2 else t,
}
LATE_SHARING = {
    "constant": lambda a, t, i: t,
    "overlapping windows": lambda a, t, i: t[i : i + 500_000],
    "halves of a tensor": lambda a, t, i: t.view(2, -1)[i % 2].fill_(i),
    "halves of an array": lambda a, t, i: written(a.reshape(2, -1)[i % 2], i),
    "small array": lambda a, t, i: a[:20_000],
    "read-only array": lambda a, t, i: (a.setflags(write=False), a)[1],
}


@pytest.mark.parametrize("how", LATE_REFILLS)
def test_a_small_overwrite_of_a_large_new_buffer_is_an_error_before_it_is_trained_on(how):
    trainer = make_trainer(accumulate_grad_batches=2)
    with pytest.raises(RuntimeError, match=r"'big' (was|may have been) overwritten"):
        trainer.fit(Net(), RefillingLate(LATE_REFILLS[how]))
    assert trainer.global_step == 1


@pytest.mark.parametrize("how", LATE_SHARING)
def test_batches_may_begin_to_share_memory_that_is_not_overwritten(how):
    model = Net()
    make_trainer(accumulate_grad_batches=2).fit(model, RefillingLate(LATE_SHARING[how]))
    assert_same_weights(weights_of(model), train_plainly(chunks(ROWS, 8))[0])


def test_the_same_for_a_datamodules_hook():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader(ROWS, 4)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.kept = batch["id"][0].item()
            return batch

    class Reader(Net):
        def on_train_batch_start(self, batch, batch_idx):
            seen.append(self.trainer.datamodule.kept)

    seen = []
    make_trainer(accumulate_grad_batches=4).fit(Reader(), Data())
    assert seen == list(range(1000, 1024, 4))


@pytest.mark.parametrize("cause", NOT_REPLAYABLE)
def test_what_cannot_be_put_back_is_an_error(cause):
    with pytest.raises(RuntimeError, match=f"{cause}.*Keep the value in the batch"):
        make_trainer(accumulate_grad_batches=4).fit(Keeper(*NOT_REPLAYABLE[cause]), loader(ROWS, 4))


def test_swas_pass_for_batch_norm_does_not_look_ahead():
    loaded, ahead = [], []

    class Normed(Net):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(6).double()

        def forward(self, batch):
            ahead.append(loaded.count(self.current_epoch) - 1 - (batch["id"][0].item() - 1000) // 4)
            return self.body(self.norm(batch["x"]))

    model = Normed()
    data = loader(
        ROWS, 4, collate_fn=lambda r: loaded.append(model.current_epoch) or default_collate(r)
    )
    swa = StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1)
    make_trainer(callbacks=[swa], max_epochs=2).fit(model, data)
    assert ahead == [0] * 18
