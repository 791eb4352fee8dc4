import gc
import os
import time

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DistributedSampler

from lightning_devmove import (
    BatchTransfer,
    BinaryTask,
    ExactLoss,
    LossScaleGuard,
    MulticlassTask,
    TransferMonitor,
    gather_losses,
    move_to_device,
)

from ..engines import check_fsdp
from ..helpers import make_trainer
from ..models import Net, assert_same_weights, chunks, loader, make_rows, train_plainly, weights_of
from ..processes import run_ranks
from ..test_collector import LOADERS, collect
from ..test_differential import check_a_random_mix
from ..test_letting_go import Plain
from ..test_multitask import Small, as_loader
from ..test_scores import close_to, expected_figures
from ..test_simulated_device import Choosy, WithHooks

ROWS = make_rows(43)


class ForbidSyncs(L.Callback):
    """From the end of the first training batch to the end of the last."""

    def on_train_batch_end(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("default" if trainer.is_last_batch else "error")

    def on_exception(self, *_):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(("accumulation", "prefetch"), [(1, 0), (3, 0), (1, 2), (3, 2)])
def test_training_has_no_sync_and_gives_the_cpus_weights(accumulation, prefetch):
    model = Net(skips_idle=True, with_metrics=True)
    callbacks = [BatchTransfer(prefetch=prefetch), TransferMonitor(), ForbidSyncs()]
    trainer = make_trainer(
        accelerator="cuda", callbacks=callbacks, accumulate_grad_batches=accumulation
    )
    trainer.fit(model, loader(ROWS, 4))
    assert_same_weights(weights_of(model), train_plainly(chunks(ROWS, 4 * accumulation))[0])


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("precision", ["32-true", "16-true", "bf16-true", "bf16-mixed"])
def test_alike_heads_train_without_a_sync(precision):
    labels = {name: torch.tensor([0, -100, 1, 1]) for name in "abc"}
    model = Small(
        [MulticlassTask(name) for name in "abc"],
        lambda m, batch: dict(zip("abc", m.head(batch["x"]).split([2, 3, 4], 1))),
        outputs=9,
    )
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.5)
    trainer = make_trainer(accelerator="cuda", precision=precision, callbacks=[ForbidSyncs()])
    trainer.fit(model, as_loader(*[{"x": torch.eye(4), **labels}] * 30))
    assert trainer.callback_metrics["train/loss"] < 1.5  # it starts near 3


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("kind", [WithHooks, Choosy])
def test_selecting_slices_hooks_and_the_bar_need_no_sync(kind):
    shown = []

    class Watch(ForbidSyncs):
        def on_train_batch_start(self, trainer, *_):
            time.sleep(0.01)  # for the last step's loss to reach the host
            shown.append(trainer.progress_bar_metrics.get("train/loss"))

    model = kind(with_metrics=True)
    trainer = make_trainer(accelerator="cuda", callbacks=[Watch()], enable_progress_bar=True)
    trainer.fit(model, loader(ROWS, 4))
    weights, losses = train_plainly(chunks(ROWS, 4))
    assert_same_weights(weights_of(model), weights)
    assert shown[1] == pytest.approx(losses[0]) and shown[3:] == pytest.approx(losses[1:-2])


class Counting(Plain):
    def training_step(self, batch):
        return {"loss": super().training_step(batch), "sample_size": batch["x"].gt(0).sum()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize(("kind", "callback"), [(Net, BatchTransfer), (Counting, ExactLoss)])
def test_a_fit_leaves_no_pinned_memory_for_a_forked_worker_to_free(kind, callback, accumulation):
    options = {"accumulate_grad_batches": accumulation, "enable_progress_bar": True}
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        make_trainer(
            accelerator="cuda",
            precision="16-mixed",
            callbacks=[callback(), LossScaleGuard()],
            **options,
        ).fit(kind(), loader(ROWS, 4, pin_memory=True, num_workers=1))
        gc.collect()
        tensors = [found for found in gc.garbage if type(found) is torch.Tensor]
        assert tensors and [tensor for tensor in tensors if tensor.is_pinned()] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_an_edit_through_data_is_an_error():
    class Editing(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch["logp"].data[0] = torch.nan
            return batch

    with pytest.raises(RuntimeError, match=r"Task 'logp'.*`\.data`"):
        make_trainer(accelerator="cuda").fit(Editing(), loader(ROWS, 4))


@pytest.mark.parametrize("share", [1.0, 0.9, 0.1])
def test_large_labels_give_the_cpus_loss_and_gradient_whatever_the_holes_hold(share):
    pixels, flags = torch.randint(70, (4, 128, 128)), torch.rand(300, 300).round()
    batch = {
        "pixels": pixels.masked_fill(torch.rand(pixels.shape) > share, 255).byte(),
        "flags": flags.masked_fill(torch.rand(flags.shape) > share, torch.nan),
    }
    outputs = {
        "pixels": torch.randn(4, 70, 128, 128).masked_fill(
            batch["pixels"][:, None] == 255, torch.nan
        ),
        "flags": torch.randn(300, 300).masked_fill(batch["flags"].isnan(), torch.inf),
    }
    tasks = [
        MulticlassTask("pixels", class_dim=1, ignore_index=255),
        BinaryTask("flags", columns=range(300)),
    ]
    found = []
    for device in ("cpu", "cuda"):
        leaves = {
            key: output.detach().to(device).requires_grad_() for key, output in outputs.items()
        }
        loss = gather_losses(tasks, leaves, move_to_device(batch, device)).loss
        found.append([loss, *torch.autograd.grad(loss, [*leaves.values()])])
    torch.testing.assert_close(*found, check_device=False)


@pytest.mark.parametrize("seed", range(12))
def test_random_mixes_of_tasks(seed):
    check_a_random_mix(seed, "cuda")


def test_a_fused_optimizer_trains_on_after_a_step_without_labels():
    model = Small([MulticlassTask("y")], lambda m, batch: m.head(batch["x"]))
    model.configure_optimizers = lambda: torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    batches = [{"x": torch.eye(4), "y": torch.full((4,), label)} for label in (-100, 1)]
    trainer = make_trainer(accelerator="cuda", precision="16-mixed")
    trainer.fit(model, as_loader(*batches * 20))
    assert trainer.callback_metrics["train/loss"] < 0.5


def test_a_class_out_of_range_is_caught_before_the_device_asserts():
    model = Small([MulticlassTask("y")], lambda m, batch: m.head(batch["x"]))
    with pytest.raises(ValueError, match="Found 3"):
        make_trainer(accelerator="cuda").fit(
            model, as_loader({"x": torch.eye(4), "y": torch.arange(4)})
        )
    assert torch.ones(1, device="cuda").item() == 1


@pytest.mark.parametrize("prefetch", [0, 2])
def test_scores(prefetch):
    trainer = make_trainer(accelerator="cuda", callbacks=[BatchTransfer(prefetch=prefetch)])
    found = trainer.test(Net(skips_idle=True, with_metrics=True), loader(ROWS, 4))
    assert found == [close_to(expected_figures(ROWS, "test"))]


def test_predictions():
    collect(LOADERS["sorted"], accelerator="cuda")


def on_gpus(ranks, backend):
    """Under gloo the ranks share the first GPU, which NCCL does not allow."""
    devices = [torch.device("cuda", rank * (backend == "nccl")) for rank in range(ranks)]
    return {"parallel_devices": devices, "process_group_backend": backend}


def check_ddp(ranks, backend):
    class Checked(Net):
        def forward(self, batch):
            assert batch["id"].is_cpu and batch["x"].is_cuda
            return super().forward(batch)

    def make():
        strategy = DDPStrategy(**on_gpus(ranks, backend))
        options = {
            "accumulate_grad_batches": 2,
            "callbacks": [BatchTransfer(keep_on_host=["id"], prefetch=1)],
        }
        return make_trainer(accelerator="auto", devices="auto", strategy=strategy, **options)

    model = Checked(skips_idle=True, with_metrics=True)
    (found,) = make().test(model, loader(ROWS, 4), verbose=False)
    assert found == close_to(expected_figures(ROWS, "test"))
    sampler = DistributedSampler(ROWS, ranks, int(os.environ["LOCAL_RANK"]), shuffle=False)
    make().fit(model, loader(ROWS, 2, sampler=sampler))
    assert_same_weights(weights_of(model), train_plainly(chunks(ROWS, 4 * ranks))[0])


@pytest.mark.parametrize(("ranks", "backend"), [(1, "nccl"), (2, "gloo"), (2, "nccl")])
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_distributed(engine, ranks, backend):
    if backend == "nccl" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    if engine == "ddp":
        run_ranks(ranks, check_ddp, ranks, backend, timeout=60)
    else:
        run_ranks(ranks, check_fsdp, ranks, on_gpus(ranks, backend), timeout=60)
