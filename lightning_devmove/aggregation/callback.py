"""The callback that combines the tasks' losses or gradients by a TorchJD method."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..exact_loss.callback import ExactLoss
from ..trainer.adapter import loops
from ..trainer.adapter.namespaces import Callback, is_users
from ..trainer.pipeline import Pipeline
from ..trainer.ranks import Meeting
from ..trainer.task_run import TaskRun
from .method import Method
from .steps import AggregatedSteps

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

STATE_VERSION = 1


class GradientAggregation(Callback):
    """A callback that trains a `MultiTaskMixin` module by a TorchJD method, as on one big batch.

    The method sees each task's weighted loss, or its gradient, over the whole optimizer step and
    all ranks. Each column is a task, and one without labels in the step is left out. This needs the
    `aggregation` extra.

    Args:
        method: A TorchJD aggregator or scalarizer. Any vector of its own has an entry for each
            task or column, in their order.

    Example:
        >>> import lightning as L, torch
        >>> from torchjd.aggregation import PCGrad
        >>> from lightning_devmove import GradientAggregation, MultiTaskMixin, RegressionTask
        >>> class Shared(MultiTaskMixin, L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.guess = torch.nn.Parameter(torch.zeros(()))
        ...     def configure_tasks(self):
        ...         return [RegressionTask("y", columns=["up", "down"])]
        ...     def forward(self, batch):
        ...         return self.guess.expand_as(batch["y"])
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.5)
        >>> loader = torch.utils.data.DataLoader([{"y": torch.tensor([4.0, -1.0])}])
        >>> model, options = Shared(), {"accelerator": "cpu", "max_epochs": 1, "barebones": True}
        >>> L.Trainer(callbacks=[GradientAggregation(PCGrad())], **options).fit(model, loader)
        >>> model.guess.item()  # the tasks wholly conflict; without the callback, 3.0
        0.0
    """

    def __init__(self, method: nn.Module) -> None:
        self._method = Method(method)
        self._seed = 0
        self._loaded: dict[str, Any] | None = None
        self._names: list[str] = []
        self._is_fitting = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if (reason := _reason_to_refuse(trainer, pl_module)) is not None:
            raise ValueError(f"GradientAggregation {reason}.")
        pipeline, run = Pipeline.find(trainer), TaskRun.find(trainer)
        assert pipeline is not None and run is not None
        self._loaded, self._is_fitting = None, False  # a test may have loaded a checkpoint
        self._seed = run.ranks.from_rank(Meeting.AGGREGATION, 0, torch.initial_seed)
        AggregatedSteps(pipeline, run, self._method, lambda: self._seed)
        # Not in `on_fit_start`, where the Tuner may come first and save the optimizer's state.
        pipeline.patches.call_after(trainer.strategy, "setup", lambda: self._begin(trainer, run))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._is_fitting = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not loops.is_epoch_broken_off(trainer):
            self._method.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        setup = {"method": self._method.name, "tasks": self._names, "seed": self._seed}
        return {"version": STATE_VERSION, **setup, "state": self._method.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (version := state_dict.get("version")) != STATE_VERSION:
            raise ValueError(
                f"GradientAggregation needs a state of version {STATE_VERSION}. Found {version!r}."
            )
        self._loaded = state_dict
        if self._is_fitting:  # a finder goes back to where it began
            self._restore_loaded()

    def _begin(self, trainer: Trainer, run: TaskRun) -> None:
        method, names = self._method, list(run.tasks.names)
        if any(isinstance(one, torch.optim.LBFGS) for one in trainer.optimizers):
            raise ValueError("GradientAggregation cannot serve LBFGS, which needs a true loss.")
        method.require_slots(names)
        continues_fit = trainer.global_step > 0 and names == self._names
        if not continues_fit:
            method.reset(len(names))
        self._names, self._is_fitting = names, True
        self._restore_loaded()
        method.module.to(trainer.strategy.root_device)
        for optimizer in trainer.optimizers:
            known = {id(one) for group in optimizer.param_groups for one in group["params"]}
            # In the first group, since a scheduler has counted the groups already.
            optimizer.param_groups[0]["params"] += [
                one for one in method.module.parameters() if id(one) not in known
            ]

    def _restore_loaded(self) -> None:
        method, loaded, self._loaded = self._method, self._loaded, None
        if loaded is None:
            return
        self._seed = loaded["seed"]
        if not loaded["state"]:
            return
        if (loaded["method"], loaded["tasks"]) != (method.name, self._names):
            raise ValueError(
                f"GradientAggregation: the checkpoint has the state of {loaded['method']} for "
                f"the tasks {loaded['tasks']}. Found {method.name} for {self._names}."
            )
        method.load_state_dict(loaded["state"])


def _reason_to_refuse(trainer: Trainer, module: LightningModule) -> str | None:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if TaskRun.find(trainer) is None:
        return f"needs a module with MultiTaskMixin. Found {type(module).__name__}"
    if not module.automatic_optimization:
        return "needs automatic optimization. Found automatic_optimization=False"
    if loops.is_sharded(trainer):
        return f"needs each whole gradient, which {type(trainer.strategy).__name__} shards. Use DDP"
    if is_users("combine_losses", module):
        return "takes the place of combine_losses. Delete one of them"
    if sum(isinstance(one, (GradientAggregation, ExactLoss)) for one in callbacks) > 1:
        return "cannot stand beside another, or beside ExactLoss"
    return None
