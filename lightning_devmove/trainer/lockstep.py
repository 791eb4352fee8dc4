"""Keeping the ranks of a run in step, for the mixin and ExactLoss alike."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import _private
from ..patches import Patches
from .adapter import logs, loops, own_decisions, passes, steps
from .adapter.patched_trainer import never_skip_evaluation
from .dummy_batches import DummyBatches
from .even_pass import EvenPass, has_true_length
from .idle_heads import IdleHeads
from .loaders import Loaders
from .ranks import Meeting, Ranks
from .repeats import Repeats
from .roll_call import RollCall

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.utilities import CombinedLoader


class Lockstep:
    """Every rank gets equally many training batches, and takes part in each one's collectives.

    It works by patches, so it goes on while the Tuner has the callbacks away.

    Attributes:
        has_dummy: Whether the batch in hand is a dummy.
    """

    def __init__(self, trainer: Trainer, patches: Patches, loaders: Loaders) -> None:
        self._trainer, self._patches, self._loaders = trainer, patches, loaders
        self.ranks, self.heads = Ranks(trainer), IdleHeads(trainer)
        self.repeats = Repeats(trainer, patches)
        self.roll_call = RollCall(trainer, patches, self.ranks)
        self.has_dummy = self._step_returned_none = self._has_told_of_dummies = False
        self._training_dummies = DummyBatches(self.ranks)
        self._evaluation_dummies = DummyBatches(self.ranks)
        self._latest_pass: EvenPass | None = None
        self._ddp: DistributedDataParallel | None = None
        self._set_aside: list[tuple[Tensor, Tensor]] = []
        steps.after_batch_hooks(trainer, patches, self._end_batch)
        if trainer.training:
            self._join_training()
        if self.ranks.count > 1:
            loaders.repeats = self.repeats
            never_skip_evaluation(trainer, patches)
            if not trainer.predicting:
                self._join_evaluation()

    def begin_batch(self, index: int, loader: int) -> None:
        even_pass = self._loaders.even_pass()
        self.has_dummy = even_pass is not None and even_pass.take_turn(index, loader)
        if self.has_dummy and self.ranks.count > 1 and not self._has_told_of_dummies:
            self._has_told_of_dummies = True
            warnings.warn(
                f"Rank {self.ranks.own} has no batch {index} of its own, so it runs an earlier one "
                "to keep in step. Its labels count for nothing, and the means of self.log leave it "
                "out, but your hooks, metrics and batch norm see it.",
                stacklevel=2,
            )

    def replace_none(self, index: int, hand_over: Callable[[Any], Any]) -> Any:
        """For a training batch that is None after its hooks. `hand_over` takes another through."""
        trainer, even_pass = self._trainer, self._loaders.even_pass()
        if even_pass is None or not even_pass.needs_dummies:
            return None
        dummy = even_pass.dummy_for(index, 0)
        if dummy is not None and (batch := hand_over(dummy)) is not None:
            return batch
        if dummy is not None and self.ranks.count > 1:
            raise RuntimeError(
                "A batch hook has returned None for this rank's first batch, which is what it runs "
                "to keep in step when it has no other. Return None from the collate function or "
                "from training_step instead."
            )
        self._training_dummies.forget(0)
        if index % trainer.accumulate_grad_batches == 0 and trainer.accumulate_grad_batches > 1:
            trainer.optimizers[0].zero_grad()  # Lightning skips that along with the batch
        return None

    def run_step(self, step: Callable[[], Any]) -> Any:
        """A process on its own has no collective to join, so there a dummy gives None unseen."""
        output = None if self.has_dummy and not self.heads.is_wrapped() else step()
        self._step_returned_none = output is None
        return output

    def set_gradients_aside(self) -> None:
        """A run within the fit clears the gradients, though their step be unfinished."""
        trainer = self._trainer
        if trainer.accumulate_grad_batches > 1 and not self._set_aside:
            groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
            held = [*self.heads.trainable(), *(p for group in groups for p in group["params"])]
            self._set_aside = [(p, p.grad) for p in held if p.grad is not None]

    # Setting up.

    def _join_training(self) -> None:
        trainer, patches = self._trainer, self._patches
        passes.watch_loaders(trainer.fit_loop, patches, self._take_up_for_training)
        passes.before_training_batches(trainer, patches, self._begin_epoch)
        steps.before_training_step(trainer, patches, self._recover_from_inner_run)
        steps.wrap_optimization(trainer, patches, self._run_optimization)
        steps.wrap_backward(trainer, patches, self._run_backward)
        if not trainer.lightning_module.automatic_optimization:
            steps.replace_backward_loss(trainer, patches, self.heads.reach_parameters)
        if self.ranks.count > 1:
            passes.forget_training_loaders(trainer)
            passes.refuse_states_of_other_ranks(trainer, patches, self._has_run_out)
            logs.leave_out_of_means(trainer.fit_loop.epoch_loop, patches, lambda: self.has_dummy)

    def _join_evaluation(self) -> None:
        trainer, patches, roll_call = self._trainer, self._patches, self.roll_call
        loop, is_sharded = loops.evaluation_loop(trainer), loops.is_sharded(trainer)
        passes.watch_loaders(loop, patches, self._take_up_for_evaluation)
        if is_sharded:
            logs.leave_out_of_means(loop, patches, lambda: self.has_dummy)

        def between_batches() -> None:
            if not is_sharded:  # sharded ranks check for a signal in their even pass
                roll_call.leave_evaluation_if_signalled()

        own_decisions.surround_evaluation(
            trainer,
            patches,
            start=self._begin_evaluation,
            between_batches=between_batches,
            end=roll_call.end_evaluation,
        )

    def _take_up_for_training(self, loaders: CombinedLoader) -> None:
        self.repeats.expect(loaders, are_for_training=True)
        passes.reroute(loaders, self._patches, self._training_pass)

    def _take_up_for_evaluation(self, loaders: CombinedLoader) -> None:
        self.repeats.expect(loaders, are_for_training=False)
        # Under DDP no forward needs the other ranks, and a dummy would enter the user's metrics.
        if loops.is_sharded(self._trainer):
            passes.reroute(loaders, self._patches, self._evaluation_pass)

    def _training_pass(
        self, loaders: CombinedLoader, entries: Iterator[passes.Entry], lengths: list[float]
    ) -> EvenPass:
        return EvenPass(
            self._trainer,
            self.ranks,
            self._training_dummies,
            entries,
            lengths,
            is_training=True,
            are_lengths_true=all(map(has_true_length, loaders.flattened)),
        )

    def _evaluation_pass(
        self, loaders: CombinedLoader, entries: Iterator[passes.Entry], lengths: list[float]
    ) -> EvenPass:
        return EvenPass(
            self._trainer,
            self.ranks,
            self._evaluation_dummies,
            entries,
            lengths,
            is_training=False,
            before_asking=partial(self.roll_call.stop_if_signalled, Meeting.NEXT_BATCH),
        )

    # Running.

    def _begin_evaluation(self) -> None:
        self.roll_call.begin_evaluation()
        # DDP leaves this to the first forward, which a rank without rows never runs.
        if isinstance(model := self._trainer.strategy.model, DistributedDataParallel):
            _private.broadcast_buffers_if_due(model)

    def _end_batch(self) -> None:
        self.has_dummy = False

    def _has_run_out(self) -> bool:
        if self._latest_pass is None:
            return False
        return self._latest_pass.own_end <= loops.next_train_batch_index(self._trainer)

    def _recover_from_inner_run(self) -> None:
        """A test within the fit takes the model out of DDP, and its ranks would train apart."""
        strategy = self._trainer.strategy
        if self._ddp is not None and strategy.model is self._ddp.module:
            strategy.model = self._ddp
        while self._set_aside:
            parameter, gradient = self._set_aside.pop()
            parameter.grad = gradient.to(parameter.device)

    def _begin_epoch(self, loaders: CombinedLoader, resumed_after: int) -> None:
        self.heads.list_parameters()
        if isinstance(model := self._trainer.strategy.model, DistributedDataParallel):
            self._ddp = model
        self._latest_pass = passes.pass_over(loaders)
        if self._latest_pass is not None:
            self._latest_pass.resumed_after = resumed_after

    def _run_optimization(self, run: Callable[[], Any], *_: Any) -> Any:
        """Hooks get no loss for a step that gave none, though a zero was back-propagated."""
        self._step_returned_none = False
        try:
            outputs = run()
        finally:
            self.heads.forget_stand_in()
        return {} if self._step_returned_none else outputs

    def _run_backward(self, backward: Callable[[], None], loss: Tensor) -> None:
        """The ranks compare which parameters they have used, while DDP averages the gradients."""
        if not self.heads.averages_gradients() or not loss.requires_grad:
            return backward()
        answers: list[Callable[[], np.ndarray]] = []

        def ask() -> None:
            if not answers:
                answers.append(self.roll_call.begin_in_backward(self.heads.used_parameters()))

        with loss.register_hook(lambda _: _private.call_at_end_of_backward(ask)):
            backward()
        ask()  # a `backward` of the user's may have gone around the loss
        self.heads.drop_unused_gradients(answers[0]())
