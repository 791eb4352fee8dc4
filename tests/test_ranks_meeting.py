"""Where ranks wait for each other: clocks, signals, mismatches, the host group and its cost."""

import copy
import os
import signal
import time
import warnings
from datetime import timedelta
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

from lightning_devmove import ExactLoss

from . import exact_loss_models as plain
from .helpers import make_trainer
from .models import Net, assert_same_weights, chunks, loader, make_rows, train_plainly, weights_of
from .processes import rank, run_ranks
from .test_scores import close_to, expected_figures

ROWS = make_rows(48)
TWO = {"strategy": "ddp", "devices": 2}


def modules_and_data():
    """For the mixin and for ExactLoss: a module, its callbacks, and twelve batches a rank."""
    sampler = torch.utils.data.DistributedSampler(ROWS, 2, rank(), shuffle=False)
    yield Net(), [], loader(ROWS, 2, sampler=sampler)
    yield plain.Evaluated(), [ExactLoss("y")], plain.as_loader(plain.make_batches(*[3] * 24))


def validate_by_the_clock():
    class FastClock(L.Callback):
        """On one rank, each batch takes 25 minutes."""

        def on_train_batch_start(self, trainer, *_):
            trainer._last_val_time -= 1500 * rank()

        def on_validation_start(self, trainer, module):
            validated.append(trainer.fit_loop.epoch_loop.batch_idx)

    for model, callbacks, data in modules_and_data():
        validated, interval = [], {"val_check_interval": timedelta(hours=1)}
        options = {"callbacks": [FastClock(), *callbacks], "accumulate_grad_batches": 2}
        make_trainer(**TWO, **options, **interval).fit(model, data, data)
        assert validated == [3, 7, 11]  # within a step, the ranks hear of it a batch later


@pytest.mark.skipif(
    not hasattr(L.pytorch.trainer.setup, "_parse_time_interval_seconds"), reason="older Lightning"
)
def test_ranks_agree_on_a_time_based_interval():
    run_ranks(2, validate_by_the_clock, timeout=60)


def stop_at_signals():
    class Signal(L.Callback):
        def __init__(self, hook, count):
            self.calls = 0
            setattr(self, hook, lambda *_, **__: self.call(count))

        def call(self, count):
            self.calls += 1
            if self.calls == count:
                os.kill(os.getpid(), signal.SIGTERM)

        def on_exception(self, trainer, *_):
            trainer.save_checkpoint("last.ckpt")  # with a barrier, as ModelCheckpoint's has

    hooks = ["on_train_batch_start", "on_before_backward", "on_train_batch_end"]
    places = [(hook, count) for hook in hooks for count in (1, 2, 3)]
    places += [("on_validation_batch_end", 1), ("on_validation_batch_end", 12), (hooks[0], 12)]
    stops = []
    for number, place in enumerate(places):
        # The signal reaches the other rank at the same place, elsewhere, or never.
        other = [place, places[number - 1], (hooks[0], 0)][number % 3]
        for model, callbacks, data in modules_and_data():
            callbacks = [Signal(*(other if rank() else place)), *callbacks]
            trainer = make_trainer(
                **TWO, callbacks=callbacks, accumulate_grad_batches=3, max_epochs=3
            )
            with pytest.raises(SystemExit):
                trainer.fit(model, data, data)
            assert trainer.received_sigterm
            stops.append(trainer.fit_loop.epoch_loop.total_batch_idx + 1)
            assert stops[-1] <= (place[1] + 2 if "train" in place[0] or "back" in place[0] else 12)
    return stops


def test_ranks_stop_together_wherever_sigterm_strikes():
    first, second = run_ranks(2, stop_at_signals)
    assert first == second


def signal_around_a_collective_in_validation():
    class Gathering(Net):
        def validation_step(self, batch, index):
            if index == 2 + self.global_rank:  # so one rank has left while the other goes on
                os.kill(os.getpid(), signal.SIGTERM)
            self.last = self.all_gather(torch.tensor(index))

    with pytest.raises(SystemExit):
        make_trainer(**TWO).validate(model := Gathering(), loader(ROWS, 2))
    assert model.last.tolist() == [3, 3]


def test_sigterm_between_the_collectives_of_validation_steps():
    run_ranks(2, signal_around_a_collective_in_validation, timeout=60)


def run_a_test_within_the_fit():
    class Testing(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            state = copy.deepcopy(trainer.state)
            trainer.test(module, data, verbose=False)
            trainer.state = state

    for model, callbacks, data in modules_and_data():
        model.train_dataloader, twin = lambda data=data: data, copy.deepcopy(model)
        make_trainer(**TWO, callbacks=[Testing(), *callbacks], max_epochs=2).fit(model)
        make_trainer(**TWO, callbacks=callbacks, max_epochs=2).fit(twin, data)
        assert_same_weights(weights_of(model), weights_of(twin))


def test_ranks_go_on_averaging_after_a_test_within_the_fit():
    run_ranks(2, run_a_test_within_the_fit, timeout=60)


def test_a_second_trainer_within_an_accumulated_step_loses_no_gradient():
    class Testing(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            make_trainer().test(module, loader(ROWS, 48), verbose=False)
            module.trainer = trainer

    trainer = make_trainer(callbacks=[Testing()], accumulate_grad_batches=3)
    trainer.fit(model := Net(), loader(ROWS, 8))
    assert_same_weights(weights_of(model), train_plainly(chunks(ROWS, 24))[0])


class GathersTwice(Net):
    def training_step(self, batch):
        if self.global_rank:
            self.gather_losses(self(batch), batch)
        return super().training_step(batch)


class StopsAlone(Net):
    def on_train_batch_end(self, *_):
        self.trainer.should_stop = self.global_rank == 1 and self.global_step == 3


class HasMoreTasks(Net):
    def configure_tasks(self):
        return super().configure_tasks()[: 4 + self.global_rank]


def fit(kind, **options):
    make_trainer(devices=2, strategy=DDPStrategy(**options)).fit(kind(), loader(ROWS, 2))


@pytest.mark.parametrize(
    ("kind", "parts"),
    [
        (
            GathersTwice,
            [
                "1 of them at gather_losses in a training_step",
                "them at the end of a training batch's",
            ],
        ),
        (
            StopsAlone,
            [
                "1 of them at gather_losses in a training_step",
                "them at the end of a training epoch",
            ],
        ),
        (HasMoreTasks, ["different numbers of values to gather_losses", "same tasks"]),
    ],
)
def test_ranks_at_different_places_name_both(kind, parts):
    other, error = run_ranks(2, fit, kind, may_fail=True, timeout=60)
    assert all(part in error for part in parts) and "Traceback" in other


class Late(Net):
    def training_step(self, batch):
        time.sleep(8 * self.global_rank)
        return super().training_step(batch)


def fit_with_a_timeout():
    dist.init_process_group("gloo", rank=rank(), world_size=2)  # starting may take longer
    fit(Late, timeout=timedelta(seconds=3))


def test_the_strategys_timeout_is_honoured():
    error, _ = run_ranks(2, fit_with_a_timeout, may_fail=True, timeout=60)
    assert (
        "Timed out waiting 3000ms" in error and "in vain for the others at gather_losses" in error
    )


def fit_without_gloo(backend):
    def new_group(*args, stock=dist.new_group, **options):
        timeouts.append(options["timeout"])
        group = stock(*args, **options)
        if rank():
            raise RuntimeError("connectFullMesh failed")
        return group

    timeouts = []
    with (
        mock.patch.object(dist, "new_group", new_group),
        mock.patch.object(dist, "get_backend", lambda *_: backend),
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        model, trainer = Net(with_metrics=True), make_trainer(**TWO, accumulate_grad_batches=2)
        (scores,) = trainer.test(model, loader(ROWS, 5), verbose=False)
        trainer.fit(model, next(modules_and_data())[2])
    assert scores == close_to(expected_figures(ROWS, "test"))
    assert_same_weights(weights_of(model), train_plainly(chunks(ROWS, 8))[0])
    assert sum("GLOO_SOCKET_IFNAME" in str(one.message) for one in said) == 1 - rank()
    assert timeouts == [timedelta(minutes=30 if backend == "gloo" else 1)]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_where_gloo_cannot_start_the_default_group_serves(backend):
    run_ranks(2, fit_without_gloo, backend, timeout=60)


def count_traffic(ranks):
    """For each module and accumulation: a step's collectives from Python, and their bytes."""
    calls, found = [], {}
    for name in ("all_reduce", "broadcast", "all_gather", "gather", "barrier"):
        stock = getattr(dist, name)
        setattr(
            dist, name, lambda *a, f=stock, **k: calls.append(a[0].nbytes if a else 0) or f(*a, **k)
        )

    class Meter(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            marks.append(len(calls))

    for accumulation in (1, 4):
        rows, batches = make_rows(24 * ranks), plain.make_batches(*[3] * 12 * ranks)
        cases = {"mixin": (Net(True), [], loader(rows, 2))}
        cases["ExactLoss"] = plain.Model(), [ExactLoss("y")], plain.as_loader(batches)
        for name, (model, callbacks, data) in cases.items():
            marks, options = [], {"accumulate_grad_batches": accumulation, "devices": ranks}
            make_trainer(strategy="ddp", callbacks=[Meter(), *callbacks], **options).fit(
                model, data
            )
            in_step = calls[marks[4] : marks[4 + accumulation]]
            found[name, accumulation] = len(in_step), sum(in_step)
    return found


def test_a_steps_traffic_does_not_grow_with_the_ranks():
    two, four = (run_ranks(ranks, count_traffic, ranks)[0] for ranks in (2, 4))
    assert two == four
    assert all(count == 1 + accumulation for (_, accumulation), (count, _) in two.items())
