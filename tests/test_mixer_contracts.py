"""What the mixer assumes of private names in torch, torchdata and Lightning."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_devmove._private import unstarted_copy
from lightning_devmove.trainer.adapter import loops
from tests.helpers import make_trainer


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_copy_has_its_own_workers_and_takes_a_new_sampler(kind):
    loader = kind(range(4), 2, num_workers=1, persistent_workers=True)
    if kind is StatefulDataLoader:
        loader.state_dict()
        clone = unstarted_copy(loader, batch_sampler=[[3]])
    batches = iter(loader)
    if kind is DataLoader:
        clone = unstarted_copy(loader, batch_sampler=[[3]])
    assert [batch.tolist() for batch in clone] == [[3]]
    assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3]]


class Watcher:
    def __init__(self, trainer):
        self.trainer, self.seen = trainer, []

    def __len__(self):
        return 5

    def __iter__(self):
        for _ in range(5):
            done = loops.completed_train_batches(self.trainer)
            self.seen.append((done, loops.unloaded_state(self.trainer, self)))
            yield torch.ones(1)

    def state_dict(self):
        return {"fetched": len(self.seen)}

    def load_state_dict(self, state):
        pass


class Net(L.LightningModule):
    def __init__(self, sets_up_early):
        super().__init__()
        self.layer, self.sets_up_early = torch.nn.Linear(1, 1), sets_up_early

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        assert not self.sets_up_early or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters())


@pytest.mark.filterwarnings("ignore:Be aware that when using")
@pytest.mark.parametrize("sets_up_early", [False, True])
def test_the_fit_loops_progress_and_the_state_that_it_has_not_loaded(sets_up_early):
    saver = ModelCheckpoint(".", "saved", every_n_train_steps=2)
    first = Watcher(make_trainer(callbacks=saver, enable_checkpointing=True, limit_train_batches=3))
    first.trainer.fit(Net(False), first)
    assert first.seen == [(0, None), (1, None), (2, None)]
    second = Watcher(make_trainer(limit_train_batches=3))
    second.trainer.fit(Net(sets_up_early), second, ckpt_path="saved.ckpt")
    assert second.seen == [(2, {"fetched": 2} if sets_up_early else None)]
