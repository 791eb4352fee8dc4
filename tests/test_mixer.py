"""TaskMixer in plain loops: schedules, shares, randomness and bad input."""

import copy
import io
import pickle
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_devmove import TaskMixer
from lightning_devmove.data import sharder

from .helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")


def numbers(count, start=0, batch_size=2, kind=DataLoader, **options):
    return kind(range(start, start + count), batch_size, **options)


def three(**options):
    return {
        "a": numbers(8, **options),
        "b": numbers(3, 100, **options),
        "c": numbers(2, 200, **options),
    }


def epoch(mixer):
    return [batch.tolist() for batch in mixer]


def letters(mixer):
    return "".join("abc"[batch[0] // 100] for batch in epoch(mixer))


def rows(batches):
    return [row for batch in batches for row in batch]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(copy.deepcopy(state), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def broken_off(make, stop):
    """Two epochs of a mixer that is replaced by a new one after `stop` batches."""
    first, seen = make(), []
    for number in range(2):
        first.set_epoch(number)
        for batch in first:
            seen.append(batch.tolist())
            if len(seen) == stop:
                second = make()
                second.load_state_dict(through_a_file(first.state_dict()))
                for later in range(number, 2):
                    second.set_epoch(later)
                    seen += epoch(second)
                return seen
    raise AssertionError("never stopped")


def unbroken(make):
    mixer = make()
    return epoch(mixer) + epoch(mixer)


class Noisy(Dataset):
    def __init__(self, count):
        self.count, self.loaded = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


class Stream(IterableDataset):
    def __init__(self, count):
        self.count, self.loaded, self.start, self.at = count, [], 0, 0

    def __len__(self):
        return self.count

    def __iter__(self):
        start, self.start = self.start, 0
        for self.at in range(start + 1, self.count + 1):  # noqa: B020
            self.loaded.append(self.at - 1)
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class Shuffling(IterableDataset):
    def __len__(self):
        return 6

    def __iter__(self):
        return iter(random.sample(range(6), 6))


class Buckets:
    """A batch sampler with batches of several sizes and a generator of its own."""

    def __init__(self):
        self.generator = np.random.default_rng()
        self.batches = [[0], [1, 2], [3, 4, 5], [6], [7, 8]]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return (self.batches[number] for number in self.generator.permutation(len(self)))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"schedule": "sequential"}, "aaaabbc"),
        ({"schedule": "round_robin"}, "abcabaa"),
        ({"schedule": "round_robin", "refill": True}, "abc" * 4),
        ({"schedule": "sequential", "max_batches": 2}, "aabbc"),
        ({"schedule": "sequential", "refill": True, "max_batches": {"a": 3, "c": 2}}, "aaabbbcc"),
    ],
)
def test_fixed_schedules(options, expected):
    mixer = TaskMixer(three(), **options)
    assert len(mixer) == len(expected)
    assert letters(mixer) == expected
    assert "".join(map(mixer.loader_name, range(len(mixer)))) == expected


def test_proportional_gives_every_batch_once_in_a_new_order():
    mixer = TaskMixer(three(shuffle=True))
    epochs = [epoch(mixer) for _ in range(4)]
    assert all(sorted(rows(one)) == [*range(8), 100, 101, 102, 200, 201] for one in epochs)
    assert len({tuple(batch[0] // 100 for batch in one) for one in epochs}) > 1
    assert len({tuple(row for row in rows(one) if row < 100) for one in epochs}) == 4
    assert epoch(TaskMixer(three(shuffle=True))) == epochs[0]
    assert epoch(TaskMixer(three(shuffle=True), seed=1)) not in epochs


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"weights": {"a": 0.05, "b": 0.95, "c": 0}}, [0.05, 0.95, 0]),
        ({"temperature": 2}, [2, 2**0.5, 1]),
        ({"temperature": 1e-3}, [1, 0, 0]),
        ({"temperature": float("inf")}, [1, 1, 1]),
    ],
)
def test_sampled_shares_hold_over_many_epochs(options, shares):
    mixer = TaskMixer({"a": ["a"] * 4, "b": ["b"] * 2, "c": ["c"]}, **options)
    epochs = [list(mixer) for _ in range(200)]
    assert {len(one) for one in epochs} == {len(mixer)} == {7}
    counts = Counter(rows(epochs))
    found = [counts[name] / 1400 for name in "abc"]
    assert found == pytest.approx([share / sum(shares) for share in shares], abs=0.015)


def test_a_cap_holds_under_weights():
    weights = {"a": 0.1, "b": 0.2, "c": 0.7}
    mixer = TaskMixer(three(), weights=weights, batches_per_epoch=30, max_batches={"c": 5})
    assert Counter(letters(mixer)) == {"a": 3, "b": 6, "c": 5}


def test_a_refill_reshuffles_and_repeats_no_row_before_all_are_seen():
    loaders = {"long": numbers(24, 100), "short": numbers(8, shuffle=True)}
    seen = [row for row in rows(epoch(TaskMixer(loaders, refill=True))) if row < 100]
    passes = [tuple(seen[at : at + 8]) for at in (0, 8, 16)]
    assert len(set(passes)) == 3
    assert all(sorted(one) == list(range(8)) for one in passes)


def test_batches_pass_through_unchanged():
    batches = [object(), None, {}]
    assert all(a is b for a, b in zip(TaskMixer({"a": batches}), batches, strict=True))


SETTINGS = st.sampled_from(
    [
        {},
        {"schedule": "sequential"},
        {"schedule": "round_robin", "refill": True},
        {"temperature": 3, "batches_per_epoch": 11},
        {"max_batches": 2},
    ]
)
SIZES = st.lists(st.integers(1, 14), min_size=1, max_size=3)


def shuffled(sizes, batch_size, **options):
    return {
        str(number): numbers(size, 100 * number, batch_size, shuffle=True, **options)
        for number, size in enumerate(sizes)
    }


def counted(mixer):
    """Each batch's rows, less the repeats."""
    return [[] if mixer.is_repeat(index) else batch.tolist() for index, batch in enumerate(mixer)]


@settings(max_examples=60)
@given(SIZES, st.integers(1, 3), st.integers(2, 4), st.booleans(), SETTINGS)
def test_the_ranks_share_out_the_batches_of_one_process(sizes, size, ranks, drop_last, options):
    sizes = [count + drop_last * size * ranks for count in sizes]
    whole = epoch(TaskMixer(shuffled(sizes, size * ranks, drop_last=drop_last), **options))
    shares = [
        counted(
            TaskMixer(
                shuffled(sizes, size, drop_last=drop_last), num_replicas=ranks, rank=r, **options
            )
        )
        for r in range(ranks)
    ]
    assert [sorted(rows(step)) for step in zip(*shares, strict=True)] == list(map(sorted, whole))


@settings(max_examples=60)
@given(SIZES, SETTINGS, st.sampled_from([DataLoader, StatefulDataLoader]), st.data())
def test_resuming_anywhere_gives_the_same_batches(sizes, options, kind, data):
    def make():
        return TaskMixer(shuffled(sizes, 2, kind=kind), **options)

    expected = unbroken(make)
    assert broken_off(make, data.draw(st.integers(1, len(expected)))) == expected


@pytest.mark.parametrize("stop", [3, 7])
def test_a_loop_that_never_sets_the_epoch_goes_on_where_it_was(stop):
    expected = unbroken(lambda: TaskMixer(three(shuffle=True)))
    first, second = (TaskMixer(three(shuffle=True)) for _ in range(2))
    list(zip(range(stop), first))
    second.load_state_dict(first.state_dict())
    assert second.state_dict() == first.state_dict()
    assert epoch(second) == (expected[3:7] if stop == 3 else expected[7:])


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: DataLoader(Noisy(9), 2, shuffle=True),
        lambda: DataLoader(Noisy(9), 2, shuffle=True, num_workers=2),
        lambda: DataLoader(Noisy(9), 2, shuffle=True, num_workers=2, persistent_workers=True),
        lambda: StatefulDataLoader(Noisy(9), 2, shuffle=True, num_workers=2),
        lambda: DataLoader(Noisy(9), 2, shuffle=True, generator=torch.Generator()),
        lambda: DataLoader(Noisy(9), 2, sampler=WeightedRandomSampler([1.0] * 9, 9)),
        lambda: DataLoader(Noisy(9), None, sampler=RandomSampler(range(9), num_samples=5)),
        lambda: DataLoader(Noisy(9), batch_sampler=Buckets()),
        lambda: DataLoader(Shuffling(), 1),
    ],
)
def test_random_rows_are_resumed_and_differ_between_epochs(make_loader):
    def make():
        return TaskMixer({"a": make_loader()})

    expected = unbroken(make)
    half = len(expected) // 2
    assert expected[:half] != expected[half:]
    assert broken_off(make, half + 2) == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_no_two_rows_epochs_ranks_or_generators_draw_the_same_noise(workers):
    noise = []
    for rank in range(2):
        loader = DataLoader(Noisy(8), 2, num_workers=workers)
        mixer = TaskMixer({"a": loader}, num_replicas=2, rank=rank)
        noise += [value for row in rows(epoch(mixer) + epoch(mixer)) for value in row[1:]]
    assert len(set(noise)) == len(noise) == 48


def test_the_users_generators_and_loaders_are_left_alone():
    def draws():
        return torch.rand(()).item(), random.random(), np.random.rand(), own.get_state().tolist()

    def seed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1), own.manual_seed(1)

    own = torch.Generator()
    loader = DataLoader(Noisy(9), 2, shuffle=True, generator=own)
    before = dict(vars(loader))
    seed()
    expected = draws()
    seed()
    epoch(TaskMixer({"a": loader, "b": DataLoader(Shuffling())}, refill=True))
    assert draws() == expected
    assert vars(loader) == before


@pytest.mark.parametrize(
    ("kind", "data", "skips"),
    [
        (DataLoader, Noisy, True),
        (StatefulDataLoader, Noisy, True),
        (StatefulDataLoader, Stream, True),
        (DataLoader, Stream, False),
    ],
)
def test_skipped_rows_are_not_loaded_again(kind, data, skips):
    sets = []

    def make():
        sets.append(data(8))
        return TaskMixer({"a": kind(sets[-1], 2)})

    assert unbroken(make) == broken_off(make, 7)
    assert sets[-1].loaded == ([6, 7] if skips else list(range(8)))


class Counting(Dataset):
    calls = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.calls += 1
        return 100 * self.calls + index

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def test_a_stateful_loader_restores_its_data_sets_state():
    def make():
        return TaskMixer({"a": StatefulDataLoader(Counting(), 2, shuffle=True)})

    assert broken_off(make, 6) == unbroken(make)


class Doubling(DataLoader):
    def __init__(self, factor, **options):
        super().__init__(Tagged(), collate_fn=list, **options)
        self.factor = factor

    def __iter__(self):
        return (batch * self.factor for batch in super().__iter__())


class Tagged(Dataset):
    tag = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index, self.tag


def tag_worker(_):
    get_worker_info().dataset.tag = torch.multiprocessing.current_process().pid


def test_a_subclass_keeps_its_behaviour_and_its_persistent_workers():
    loader = Doubling(2, num_workers=1, persistent_workers=True, worker_init_fn=tag_worker)
    (_, users_worker), _ = next(iter(loader))
    mixer = TaskMixer({"a": loader}, num_replicas=2, rank=1)
    first, second = list(mixer), list(mixer)
    worker = first[0][0][1]
    assert first == second == [[(1, worker)] * 2, [(3, worker)] * 2]
    assert worker not in (None, users_worker)
    assert len(list(loader)) == 4


def test_a_mixer_pickles_in_mid_epoch():
    mixer = TaskMixer(three(shuffle=True))
    batches = iter(mixer)
    next(batches)
    assert epoch(pickle.loads(pickle.dumps(mixer))) == epoch(mixer)


def test_a_custom_batch_sampler_keeps_its_batches_across_ranks():
    shares = [
        counted(TaskMixer({"a": DataLoader(range(9), batch_sampler=Buckets())}, **share))
        for share in ({"num_replicas": 2, "rank": 0}, {"num_replicas": 2, "rank": 1})
    ]
    assert sorted(shares[0] + shares[1]) == [[], *Buckets().batches]


@pytest.mark.parametrize("collate", [None, lambda found: torch.tensor(sorted(found))])
@pytest.mark.parametrize("count", [5, 7])
def test_a_distributed_sampler_is_not_split_again_and_its_repeats_do_not_count(count, collate):
    epochs = [[], []]
    for rank in range(2):
        sampler = DistributedSampler(range(count), 2, rank)
        loader = DataLoader(range(count), 2, sampler=sampler, collate_fn=collate)
        mixer = TaskMixer({"a": loader}, num_replicas=2, rank=rank)
        for seen in epochs:
            seen += rows(counted(mixer))
        assert len(sampler) == count // 2 + 1
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(count))
    assert epochs[0] != epochs[1]


def test_already_sharded_loaders_are_taken_whole():
    loaders = {"a": numbers(4), "b": DataLoader(Stream(4), 2)}
    mixer = TaskMixer(loaders, "sequential", already_sharded=["a", "b"], num_replicas=2, rank=1)
    assert epoch(mixer) == [[0, 1], [2, 3]] * 2


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield 1


def test_max_batches_gives_an_endless_loader_a_length():
    assert epoch(TaskMixer({"a": DataLoader(Endless())}, max_batches=3)) == [[1]] * 3


def test_a_data_set_may_grow_between_epochs():
    data = [0, 1]
    mixer = TaskMixer({"a": DataLoader(data)})
    epoch(mixer)
    data.append(2)
    assert epoch(mixer) == [[0], [1], [2]]


class Lying(list):
    def __len__(self):
        return 2


class Bypassing(DataLoader):
    def __iter__(self):
        return iter([0] * len(self.dataset))


@pytest.mark.parametrize(
    ("loaders", "options", "message"),
    [
        ([numbers(2)], {}, "must be a dict"),
        ({}, {}, "one or more"),
        ({"a": Noisy(2)}, {}, "'a'.*Found a Noisy"),
        ({"a": iter([1])}, {}, "'a'.*starts afresh"),
        ({"a": []}, {}, "'a'.*at least one batch"),
        ({"a": DataLoader(Endless())}, {}, "'a'.*max_batches"),
        ({"a": Lying([1])}, {}, "'a'.*ended after 1"),
        ({"a": DataLoader(range(9), batch_sampler=Lying([[0]] * 3))}, {}, "'a'.*Found more"),
        ({"a": DataLoader(range(9), sampler=Lying([0]))}, {}, "'a'.*says, 2. Found 1"),
        ({"a": Bypassing(range(3))}, {}, "'a'.*Found a Bypassing"),
        ({"a": numbers(2, num_workers=2, in_order=False)}, {}, "'a'.*in_order"),
        ({"a": [1]}, {"num_replicas": 2, "rank": 0}, "'a'.*already_sharded"),
        ({"a": [1]}, {"num_replicas": 2, "rank": 2}, "rank must.*Found 2"),
        ({"a": [1]}, {"schedule": "random"}, "round_robin.*'random'"),
        ({"a": [1]}, {"seed": 0.5}, "seed must"),
        ({"a": [1]}, {"weights": {"b": 1}}, r"keys \['a'\]"),
        ({"a": [1]}, {"weights": {"a": -1}}, "'a'.*Found -1"),
        ({"a": [1]}, {"weights": {"a": 0}}, "above 0"),
        ({"a": [1]}, {"weights": {"a": 1}, "temperature": 1}, "both"),
        ({"a": [1]}, {"temperature": 0}, "above 0. Found 0"),
        ({"a": [1]}, {"temperature": 1, "schedule": "sequential"}, "'proportional'"),
        ({"a": [1]}, {"batches_per_epoch": 3}, "needs weights"),
        ({"a": [1]}, {"max_batches": {"b": 1}}, r"Found \['b'\]"),
        ({"a": [1]}, {"max_batches": 0.5}, "'a'.*Found 0.5"),
        ({"a": [1]}, {"already_sharded": ["b"]}, r"Found \['b'\]"),
    ],
)
def test_bad_setups_are_refused(loaders, options, message):
    with pytest.raises(ValueError, match=message):
        list(TaskMixer(loaders, **options))


def test_batches_beyond_a_streams_length_are_not_dropped_silently():
    with pytest.warns(UserWarning, match="'a' has more batches than its length, 2"):
        assert list(TaskMixer({"a": Lying([1, 2, 3])})) == [1, 2]


def test_a_state_that_does_not_fit_is_refused():
    mixer = TaskMixer(three())
    next(iter(mixer))
    state = mixer.state_dict()
    with pytest.raises(ValueError, match=r"up to 2\. Found 3"):
        mixer.load_state_dict({**state, "version": 3})
    other = TaskMixer(three(batch_size=1))
    other.load_state_dict(state)
    with pytest.raises(ValueError, match=r"'a': 4.*Found.*'a': 8"):
        epoch(other)
    other.load_state_dict(state)
    other.set_epoch(1)
    assert len(epoch(other)) == 13


class Rotating(BatchSampler):
    turns = 0

    def __iter__(self):
        self.turns += 1
        return ([(row + self.turns) % 4] for row in range(4))


def test_a_sampler_that_cannot_repeat_its_order_is_not_resumed():
    def make():
        return TaskMixer({"a": DataLoader(range(4), batch_sampler=Rotating(range(4), 1, False))})

    with pytest.raises(ValueError, match=r"'a'.*Found a Rotating"):
        broken_off(make, 6)


@pytest.mark.parametrize("kind", ["ordered", "shuffled", "stream"])
@pytest.mark.parametrize("options", [{"temperature": 5}, {"weights": {"a": 1, "b": 9}}])
def test_a_loader_goes_on_where_the_last_epoch_left_it(kind, options):
    def make():
        data = Stream(50) if kind == "stream" else range(50)
        long = DataLoader(data, 2, shuffle=kind == "shuffled")
        return TaskMixer({"a": long, "b": numbers(6, 100)}, **options), data

    mixer, data = make()
    epochs = [epoch(mixer) for _ in range(20)]
    seen = [row for row in rows(rows(epochs)) if row < 100]
    assert sorted(seen[:50]) == sorted(seen[50:100]) == list(range(50))
    assert (seen[:50] != seen[50:100]) == (kind == "shuffled")
    assert kind != "stream" or data.loaded == seen  # nothing is read twice
    other, _ = make()
    other.set_epoch(7)
    assert epoch(other) == epochs[7]


def test_the_repeats_move_with_a_pass_that_spans_epochs():
    def make(size, **share):
        return TaskMixer(
            {"a": numbers(9, 0, size), "b": numbers(5, 100, size)}, temperature=9, **share
        )

    whole, *shares = make(4), *(make(2, num_replicas=2, rank=rank) for rank in (0, 1))
    for _ in range(6):
        assert [sorted(rows(step)) for step in zip(*map(counted, shares))] == epoch(whole)


class RarelyNoisy(Noisy):
    def __getitem__(self, index):
        return super().__getitem__(index) if index % 20 == 19 else torch.zeros(4)


def test_augmentation_that_draws_for_few_rows_is_resumed():
    def make():
        return TaskMixer({"a": DataLoader(RarelyNoisy(40), 1)})

    assert all(broken_off(make, stop) == unbroken(make) for stop in (1, 25, 41))


def test_indices_are_streamed():
    mixer = TaskMixer({"a": DataLoader(range(100_000_000), 256), "b": numbers(4)}, "sequential")
    tracemalloc.start()
    first = next(iter(mixer))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert first.tolist() == list(range(256)) and peak < 4 << 20


class Drawing:
    def __len__(self):
        return 11

    def __iter__(self):
        return (
            (np.random.randint(9) + random.randrange(9) + torch.randint(9, ()).item())
            for _ in range(11)
        )


def test_the_size_of_a_chunk_changes_no_draw(monkeypatch):
    def make():
        return TaskMixer({"a": DataLoader(Noisy(30), 2, sampler=Drawing())})

    expected = unbroken(make)
    monkeypatch.setattr(sharder, "_ROWS_AT_ONCE", 4)
    assert unbroken(make) == expected == broken_off(make, 9)


def test_a_plain_loop_follows_seed_everything_on_one_process(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    assert epoch(TaskMixer(three(shuffle=True))) == epoch(TaskMixer(three(shuffle=True), seed=5))
    with pytest.warns(UserWarning, match="pass it a seed"):
        found = epoch(TaskMixer(three(shuffle=True), num_replicas=2, rank=0))
    assert found == epoch(TaskMixer(three(shuffle=True), seed=0, num_replicas=2, rank=0))


def test_a_state_of_version_1_resumes(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    stored = torch.load(ROOT / "tests" / "stored" / "mixer-1.pt", weights_only=True)
    stream = type("Later", (Stream,), {"__iter__": lambda _: iter(range(100, 110))})(10)
    loaders = {"a": numbers(20, shuffle=True), "b": DataLoader(stream, 2)}
    mixer = TaskMixer(loaders, weights={"a": 1, "b": 1})
    mixer.load_state_dict(stored["state"])
    assert stored["state"]["version"] == 1 and epoch(mixer) == stored["rest"]
    assert len(epoch(mixer)) == 15


def test_two_loops_cannot_share_a_mixer():
    mixer = TaskMixer(three())
    with pytest.raises(RuntimeError, match="one loop at a time"):
        for _ in mixer:
            epoch(mixer)
