"""The way from a loader's worker, against the same loader without packing."""

import copy
import gc
import os
import pickle
import random
import resource
import weakref
from functools import partial
from multiprocessing.reduction import ForkingPickler

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_devmove import BatchTransfer, PackedCollate, TaskMixer
from lightning_devmove.data.packed_pickle import MOST_PIPED_BYTES, PackedBatch

from .containers import KINDS, reach
from .helpers import make_trainer
from .models import Net, assert_same_weights, chunks, loader, make_rows, train_plainly, weights_of
from .processes import run_ranks
from .tensor_kinds import DTYPES, awkward_tensors, dense, random_tensor
from .test_trainer_transfer import Mixed, Plain

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:You defined a `validation"
)


def as_it_is(batch):
    return batch


def from_a_worker(*batches):
    packed = PackedCollate(as_it_is)
    return list(DataLoader(batches, batch_size=None, num_workers=1, collate_fn=packed, timeout=60))


def round_trip(batch):
    return pickle.loads(ForkingPickler.dumps(PackedBatch(batch)))


def open_files():
    return len(os.listdir("/dev/fd"))


def test_every_container_that_pickles_arrives_intact():
    values = torch.rand(2, 3), torch.rand(2, 3)
    # These cannot leave a worker without packing either.
    unpicklable = {"mappingproxy", "cached property", "tuple subclass", "OrderedDict subclass"}
    unpicklable |= {"read-only dict", "own __dict__", "own __getattr__"}
    kinds = {name: kind for name, kind in KINDS.items() if name not in unpicklable}
    sent = [make(*values) for make, _, _ in kinds.values()]
    for (name, (_, paths, check)), old, new in zip(kinds.items(), sent, from_a_worker(*sent)):
        assert type(new) is type(old) and check(new), name
        for path, value in zip(paths, values):
            assert torch.equal(reach(new, path), value) and not reach(new, path).is_shared(), name


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse)")
def test_awkward_tensors_arrive_as_they_were():
    batch = awkward_tensors() | {"parameter": torch.nn.Parameter(torch.rand(3))}
    (arrived,) = from_a_worker(batch)
    for name, tensor in batch.items():
        new = arrived[name]
        assert (type(new), new.layout, new.dtype) == (type(tensor), tensor.layout, tensor.dtype)
        assert new.requires_grad == tensor.requires_grad, name
        assert torch.equal(dense(new), dense(tensor)), name
        if tensor.layout is torch.strided and not tensor.is_nested:
            assert new.stride() == tensor.resolve_neg().stride() and not new.is_shared(), name


slices = st.builds(slice, st.integers(0, 7), st.integers(0, 7), st.integers(1, 3))


@given(st.sampled_from(DTYPES), st.lists(st.tuples(slices, slices, st.booleans()), max_size=5))
def test_views_keep_their_strides_and_share_memory_as_they_did(dtype, cuts):
    table = random_tensor(dtype, (6, 7))
    sent = [
        table[rows, columns].t() if flip else table[rows, columns] for rows, columns, flip in cuts
    ]
    arrived = round_trip(sent)
    assert [t.stride() for t in arrived] == [t.stride() for t in sent]
    for old, new in zip(sent, arrived):
        torch.testing.assert_close(arrived, sent, rtol=0, atol=0)
        old.zero_(), new.zero_()
    torch.testing.assert_close(arrived, sent, rtol=0, atol=0)


def test_only_large_tensors_and_their_views_go_by_shared_memory():
    large, data_set = torch.rand(MOST_PIPED_BYTES), torch.rand(1000, 1000)
    small = torch.rand(3)
    ((whole, part, row, first, again),) = from_a_worker(
        [large, large[:2], data_set[7], small, small]
    )
    assert whole.is_shared() and part.data_ptr() == whole.data_ptr() and torch.equal(whole, large)
    assert torch.equal(row, data_set[7]) and row.untyped_storage().nbytes() == 4000
    assert first is again and not first.is_shared()
    first.requires_grad_().detach_()  # which a view would refuse


def test_a_large_stack_is_made_in_shared_memory_and_a_small_one_is_not():
    def collate(rows):
        batch = default_collate(rows)
        return batch, [tensor.is_shared() for tensor in batch]

    rows = [(torch.rand(50_000), np.ones(3), torch.ones((), dtype=d)) for d in (None, torch.double)]
    (batch, was_shared), (stock, _) = (
        next(iter(DataLoader(rows, 2, num_workers=1, collate_fn=function)))
        for function in (PackedCollate(collate), collate)
    )
    assert was_shared == [True, False, False]
    torch.testing.assert_close(batch, stock, rtol=0, atol=0)


def test_kept_batches_hold_no_file_descriptor():
    data = DataLoader(torch.rand(10_000, 3), num_workers=1, collate_fn=PackedCollate())
    before = open_files()
    kept = list(data)
    assert len(kept) == 10_000 and open_files() - before < 10


def look_far_ahead():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    model = Net()
    trainer = make_trainer(accumulate_grad_batches=256)
    trainer.fit(model, loader(make_rows(256), 1, num_workers=1))
    return weights_of(model)


def test_looking_far_ahead_needs_no_file_descriptors():
    (found,) = run_ranks(1, look_far_ahead)
    assert_same_weights(found, train_plainly(chunks(make_rows(256), 256))[0])


class Noisy(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"x": torch.rand(2) + index + np.random.rand() + random.random(), "y": np.ones(1)}


class NoisyStream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (Noisy()[index] for index in range(worker.id, 8, worker.num_workers))


def graphs(**options):
    return GraphLoader([Data(x=torch.rand(n, 2)) for n in range(1, 9)], 2, shuffle=True, **options)


LOADERS = {
    "shuffled": partial(DataLoader, Noisy(), 2, shuffle=True),
    "stream": partial(DataLoader, NoisyStream(), 2),
    "unbatched": partial(DataLoader, Noisy(), None),
    "persistent": partial(DataLoader, Noisy(), 2, persistent_workers=True),
    "pinned": partial(DataLoader, Noisy(), 2, pin_memory=True),
    "already packed": partial(DataLoader, Noisy(), 2, collate_fn=PackedCollate()),
    "stateful": partial(StatefulDataLoader, Noisy(), 2, shuffle=True),
    "graphs": graphs,
}


def seen_in_a_fit(make_loader, model, callbacks):
    L.seed_everything(1, workers=True, verbose=False)
    data = make_loader(num_workers=2)
    make_trainer(callbacks=callbacks, max_epochs=2).fit(model, data)
    return [batch["x"] for batch in model.seen], torch.rand(1)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("kind", LOADERS)
def test_a_trainer_packs_unasked_and_batches_and_draws_are_stock_lightnings(kind):
    stock = seen_in_a_fit(LOADERS[kind], Plain(), [])
    found = seen_in_a_fit(LOADERS[kind], Plain(), [BatchTransfer()])
    torch.testing.assert_close(found, stock, rtol=0, atol=0)
    assert not any(x.is_shared() for x in found[0])
    assert kind in ("already packed", "pinned") or all(x.is_shared() for x in stock[0])


def test_spawned_workers_and_a_mixin_in_every_loop():
    model, trainer = Mixed(), make_trainer()
    options = {"multiprocessing_context": "spawn", "persistent_workers": True}
    data = DataLoader([{"y": torch.ones(1)}] * 2, num_workers=1, **options)
    trainer.fit(model, data, data)
    trainer.test(model, data)
    data = DataLoader(data.dataset, num_workers=1)
    trainer.predict(model, data)
    assert [batch["y"].is_shared() for batch in model.seen] == [False] * 8


@pytest.mark.parametrize("data", [Noisy(), NoisyStream()], ids=["indexed", "stream"])
def test_a_mixer_packs(data):
    mixer = TaskMixer({"a": DataLoader(data, 2, num_workers=1)}, max_batches=4)
    assert [batch["x"].is_shared() for batch in mixer] == [False] * 4


class Scaling:
    factor = 1

    def __call__(self, rows):
        return default_collate(rows) * self.factor


@pytest.mark.parametrize("fails", [False, True])
def test_the_loader_stays_the_users_own_during_and_after_a_run(fails):
    collate = Scaling()
    data = DataLoader(torch.ones(1), num_workers=1, collate_fn=collate)
    names = set(vars(data))

    class Changing(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            assert trainer.train_dataloader is data and data.collate_fn is collate
            collate.factor += 1
            for twin in (copy.deepcopy(data), pickle.loads(pickle.dumps(data))):
                twin.collate_fn.factor = 9
                assert next(iter(twin)).item() == 9
            if fails and trainer.current_epoch:
                raise MemoryError

    model = Plain()
    trainer = make_trainer(callbacks=[BatchTransfer(), Changing()], max_epochs=2)
    if fails:
        with pytest.raises(MemoryError):
            trainer.fit(model, data)
    else:
        trainer.fit(model, data)
    assert [batch.item() for batch in model.seen] == [1, 2]
    assert set(vars(data)) == names and data.collate_fn is collate


def test_a_loader_that_the_trainer_has_replaced_is_freed():
    made, alive = [], []

    class Reloading(Plain):
        def train_dataloader(self):
            gc.collect()
            alive.append(sum(reference() is not None for reference in made))
            data = DataLoader(torch.ones(1), num_workers=1, persistent_workers=True)
            made.append(weakref.ref(data))
            return data

    options = {"max_epochs": 4, "reload_dataloaders_every_n_epochs": 1}
    make_trainer(callbacks=[BatchTransfer()], **options).fit(Reloading())
    assert alive == [0, 1, 1, 1]


class Broken(Noisy):
    def __getitem__(self, index):
        raise KeyError(f"row {index} is gone")


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (Broken(), KeyError, r"(?s)Caught KeyError in DataLoader worker process 0.*row 0 is gone"),
        ([torch.ones(2), torch.ones(3)], RuntimeError, "stack expects each tensor to be equal"),
    ],
)
def test_a_workers_error_reads_as_before(data, error, message):
    with pytest.raises(error, match=message):
        make_trainer(callbacks=[BatchTransfer()]).test(Plain(), DataLoader(data, 2, num_workers=1))


def test_a_batch_that_cannot_be_pickled_is_an_error_and_not_a_hang():
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        from_a_worker({"rows": (row for row in range(2))})


def test_without_workers_it_only_collates():
    batch = object()
    assert PackedCollate(lambda rows: batch)([]) is batch
    assert PackedCollate()([1, 2]).tolist() == [1, 2]
    with pytest.raises(TypeError, match="collate_fn must be a function or None"):
        PackedCollate("pad")
