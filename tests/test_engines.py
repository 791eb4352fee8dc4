"""Lightning's own launchers, torchrun, and FSDP as far as a CPU allows."""

import os
import subprocess
import sys

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy

from lightning_devmove import PredictionCollector, RegressionTask

from .engines import check_fsdp
from .helpers import ROOT, make_trainer
from .models import Net, assert_same_weights, chunks, loader, make_rows, train_plainly, weights_of
from .processes import free_port, run_ranks
from .test_multitask import Small
from .test_scores import close_to, expected_figures

ROWS = make_rows(43)


class Ordered(Net):
    def train_dataloader(self):
        place = self.trainer.world_size, self.trainer.global_rank
        return loader(
            ROWS, 2, sampler=torch.utils.data.DistributedSampler(ROWS, *place, shuffle=False)
        )


def job(strategy, devices, nodes):
    """Test, then train, and check both in the process that the user started."""
    model, collector = Ordered(skips_idle=True, with_metrics=True), PredictionCollector("out")
    options = {"strategy": strategy, "devices": devices, "num_nodes": nodes}
    trainer = make_trainer(accumulate_grad_batches=2, callbacks=[collector], **options)
    assert trainer.test(model, loader(ROWS, 4), verbose=False) == [
        close_to(expected_figures(ROWS, "test"))
    ]
    assert collector.results["logp"].uids == [
        i for i, row in enumerate(ROWS) if not row["logp"].isnan()
    ]
    trainer.fit(model)
    assert_same_weights(weights_of(model), train_plainly(chunks(ROWS, 4 * devices * nodes))[0])
    print("exact")


def start(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **pipes)


def assert_exact(*processes):
    try:
        for process in processes:
            output, _ = process.communicate(timeout=200)
            assert process.returncode == 0 and "exact" in output, output
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize(("strategy", "devices"), [("ddp", 2), ("ddp_spawn", 2), ("ddp_spawn", 3)])
def test_lightnings_launchers(strategy, devices):
    assert_exact(start("-m", __name__, strategy, devices, 1))


def test_two_torchrun_nodes():
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    assert_exact(
        *(start(*torchrun, f"--node-rank={node}", "-m", __name__, "ddp", 1, 2) for node in (0, 1))
    )


def score_many_columns():
    task = RegressionTask("y", columns=range(3000))
    rows = [{"y": torch.full((3000,), float(number))} for number in range(3)]
    del os.environ["LOCAL_RANK"]
    trainer = make_trainer(strategy="ddp_fork", devices=2)
    (found,) = trainer.test(Small([task], lambda _, b: 0 * b["y"]), loader(rows, 2), verbose=False)
    return found["test/y/2999/loss"], trainer.callback_metrics["test/y/2999/loss"].item()


def test_thousands_of_scores_come_back_from_launched_processes():
    assert run_ranks(1, score_many_columns, timeout=60) == [pytest.approx((5 / 3, 5 / 3))]


def test_results_in_memory_are_refused_under_spawn():
    trainer = make_trainer(strategy="ddp_spawn", devices=2)
    with pytest.raises(ValueError, match="output_dir"):
        PredictionCollector().setup(trainer, Net(), "test")


class FSDPOnTheCPU(FSDPStrategy):
    def _setup_model(self, model):
        self.kwargs["device_id"] = self.root_device
        return torch.distributed.fsdp.FullyShardedDataParallel(
            model, mixed_precision=self.mixed_precision_config, **self.kwargs
        )


def fsdp_on_the_cpu():
    from lightning.pytorch.trainer.connectors import accelerator_connector

    accelerator_connector._AcceleratorConnector._check_strategy_and_fallback = lambda self: None
    check_fsdp(2, {"parallel_devices": [torch.device("cpu")] * 2}, FSDPOnTheCPU)


def test_fsdp():
    run_ranks(2, fsdp_on_the_cpu)


def fit_with_an_engine_that_accumulates():
    strategy = type("Engine", (DDPStrategy,), {"handles_gradient_accumulation": True})()
    make_trainer(strategy=strategy).fit(Net(), loader(ROWS, 4))


def test_an_engine_that_accumulates_by_itself_is_refused():
    (error,) = run_ranks(1, fit_with_an_engine_that_accumulates, may_fail=True)
    assert "cannot give exact results in this setup: Engine accumulates" in error


if __name__ == "__main__":
    job(sys.argv[1], *map(int, sys.argv[2:]))
