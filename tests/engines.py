"""Checks that run both on the CPU and on GPUs."""

import os

import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DistributedSampler

from .helpers import make_trainer
from .models import Net, assert_same_weights, chunks, loader, make_rows, train_plainly, weights_of


class Sharded(Net):
    def training_step(self, batch):
        assert batch["logp"].dtype is batch["w"].dtype is self.label_dtype
        return super().training_step(batch)

    def on_train_end(self):
        with FullyShardedDataParallel.summon_full_params(self.trainer.strategy.model):
            self.final_weights = weights_of(self)


def check_fsdp(ranks, strategy_options, strategy_type=FSDPStrategy):
    def fit(dtype, precision):
        rows = make_rows(43, dtype=dtype)
        model = Sharded(skips_idle=True, dtype=dtype)
        model.label_dtype = dtype
        strategy = strategy_type(auto_wrap_policy={nn.Linear}, **strategy_options)
        options = {"accelerator": "auto", "devices": "auto", "accumulate_grad_batches": 2}
        trainer = make_trainer(strategy=strategy, precision=precision, **options)
        sampler = DistributedSampler(rows, ranks, int(os.environ["LOCAL_RANK"]), shuffle=False)
        trainer.fit(model, loader(rows, 2, sampler=sampler))
        return model.final_weights, rows

    for precision in ("bf16-mixed", "bf16-true"):
        assert fit(torch.float32, precision)[0].isfinite().all()
    found, rows = fit(torch.float32, "32-true")
    expected, _ = train_plainly(chunks(rows, 4 * ranks), dtype=torch.float32)
    assert_same_weights(found, expected, 1e-4)
