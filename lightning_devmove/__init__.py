"""Intact batch transfer, label-safe half precision and exact multi-task losses for Lightning."""

from .batches.move import move_to_cpu, move_to_cuda, move_to_device
from .batches.walk import apply_to_sample
from .tasks.active import Active
from .tasks.binary import BinaryTask
from .tasks.gather import Gathered, LossShares, gather_losses
from .tasks.multiclass import MulticlassTask
from .tasks.regression import RegressionTask
from .tasks.scores import Scores
from .tasks.task import Task
from .trainer.batch_transfer import BatchTransfer
from .trainer.multitask_mixin import MultiTaskMixin
from .trainer.transfer_mixin import TransferMixin

__all__ = [
    "Active",
    "BatchTransfer",
    "BinaryTask",
    "Gathered",
    "LossShares",
    "MultiTaskMixin",
    "MulticlassTask",
    "RegressionTask",
    "Scores",
    "Task",
    "TransferMixin",
    "apply_to_sample",
    "gather_losses",
    "move_to_cpu",
    "move_to_cuda",
    "move_to_device",
]
