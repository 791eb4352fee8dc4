import pytest

from .. import kinds
from ..helpers import make_trainer
from ..models import assert_same_weights, chunks, loader, weights_of
from ..test_kinds import check_random_kinds, train_plainly
from ..test_metrics import check_slices, score_saturated_logits
from .test_training import ForbidSyncs

pytestmark = pytest.mark.filterwarnings(
    "ignore:You defined a `validation_step`", "ignore:Synchronization debug mode"
)


@pytest.mark.parametrize("seed", range(12))
def test_random_kinds(seed):
    check_random_kinds(seed, accelerator="cuda")


def test_every_kind_trains_with_no_sync():
    # CTC reads its lengths on the host, and a label made in the step has to be counted there.
    names = [name for name in kinds.NAMES if name not in ("text", "pseudo")]
    model, rows = kinds.AllKinds(names, selects=True), kinds.make_rows(24)
    trainer = make_trainer(accelerator="cuda", accumulate_grad_batches=2, callbacks=[ForbidSyncs()])
    trainer.fit(model, loader(rows, 4))
    assert_same_weights(weights_of(model), train_plainly(chunks(rows, 8), names), 1e-8)


@pytest.mark.filterwarnings("ignore:Undefined")
@pytest.mark.parametrize("seed", range(4))
def test_slices(seed):
    check_slices(seed, accelerator="cuda")


def test_saturated_logits():
    score_saturated_logits(accelerator="cuda")
