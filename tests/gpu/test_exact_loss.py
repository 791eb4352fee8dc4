import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch import nn

from lightning_devmove import BatchTransfer, ExactLoss, MasterWeightsPrecision

from ..exact_loss_models import (
    Model,
    assert_close,
    assert_exact,
    fit,
    in_steps,
    make_batches,
    train_plainly,
)
from ..processes import run_ranks
from ..test_exact_loss_counts import EDITS, Editing, check_edits, check_unrounded
from ..test_exact_loss_ranks import Sharded, rank
from .test_training import ForbidSyncs

pytestmark = [
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
    pytest.mark.filterwarnings("ignore:`training_step` returned `None`"),
]

# In steps of three, each has a count. The first batch may sync, and the last is a step of its own.
COUNTS = (1, 12, 0, 0, 7, None, 2, 0, 9, 3)


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("tells_count", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_training_has_no_sync_and_gives_one_big_batchs_weights(reduction, tells_count, prefetch):
    model, batches = Model(reduction, tells_count), make_batches(*COUNTS)
    transfer = [] if prefetch is None else [BatchTransfer(prefetch=prefetch)]
    fit(model, batches, 3, ForbidSyncs(), *transfer, accelerator="cuda")
    assert_exact(model, in_steps(3, batches), 1e-10)


@pytest.mark.parametrize("has_arrived", [False, True])
def test_an_empty_batch_adds_nothing_whether_or_not_its_count_has_reached_the_host(has_arrived):
    class Timed(Model):
        def training_step(self, batch):
            if not has_arrived:
                torch.cuda._sleep(100_000_000)
            return self.step(batch)

        def on_before_backward(self, loss):
            if has_arrived:
                torch.cuda.synchronize()

    model, batches = Timed(tells_count=True), make_batches(*COUNTS)
    fit(model, batches, 3, accelerator="cuda")
    assert_exact(model, in_steps(3, batches), 1e-10)


@pytest.mark.parametrize("tells_count", [False, True])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true", "16-mixed", "master"])
def test_half_precision(precision, tells_count):
    model = Model(tells_count=tells_count, dtype=torch.float32)
    batches = make_batches(*COUNTS, dtype=torch.float32)
    options = {"precision": precision}
    if precision == "master":
        options = {"plugins": MasterWeightsPrecision()}
    elif precision == "16-mixed":  # from the default scale, the first steps may overflow
        scaler = torch.amp.GradScaler("cuda", init_scale=1024.0)
        options = {"plugins": MixedPrecision("16-mixed", "cuda", scaler)}
    # A scaler waits for the device by itself, to learn whether to step.
    forbid = [] if "plugins" in options else [ForbidSyncs()]
    fit(model, batches, 3, *forbid, accelerator="cuda", **options)
    assert_exact(model, in_steps(3, batches), 4e-2 if "bf16" in precision else 6e-3)


@pytest.mark.parametrize(("how", "count"), EDITS)
def test_labels_that_are_edited_on_the_device(how, count):
    check_edits(how, count, ForbidSyncs(), accelerator="cuda")


def test_an_edit_through_data_is_an_error():
    with pytest.raises(RuntimeError, match=r"`\.data`"):
        fit(Editing("data"), make_batches(12, 12), 2, exact=ExactLoss("y"), accelerator="cuda")


@pytest.mark.parametrize("count", ["ntokens", None])
def test_a_number_is_read_before_the_cast(count):
    check_unrounded(count, accelerator="cuda")


def train_wrapped(ranks):
    counts = ((1, 12, 0, 0, 7), (0, 3, 0, 5, 0))[:ranks]
    by_rank = [make_batches(*own, seed=n, dtype=torch.float32) for n, own in enumerate(counts)]
    expected, _ = train_plainly(in_steps(3, *by_rank))
    options = {"accelerator": "cuda", "devices": ranks}
    for tells_count in (False, True):
        model = Model(tells_count=tells_count, dtype=torch.float32)
        fit(model, by_rank[rank()], 3, strategy=DDPStrategy(), **options)
        assert_exact(model, in_steps(3, *by_rank), 1e-4)
        model = Sharded(tells_count=tells_count, dtype=torch.float32)
        fit(
            model,
            by_rank[rank()],
            3,
            strategy=FSDPStrategy(auto_wrap_policy={nn.Linear}),
            **options,
        )
        assert_close(model.final_weights, expected, 1e-4)


@pytest.mark.parametrize("ranks", [1, 2])
def test_ddp_and_fsdp(ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip("needs two CUDA devices")
    run_ranks(ranks, train_wrapped, ranks, timeout=180)
