"""Intact batch transfer, label-safe half precision and exact multi-task losses for Lightning."""

from .aggregation.callback import GradientAggregation
from .batches.describe import describe_batch
from .batches.move import move_to_cpu, move_to_cuda, move_to_device
from .batches.walk import apply_to_sample
from .data.collator import TaskCollator
from .data.mixer import TaskMixer
from .data.packed_collate import PackedCollate
from .exact_loss.callback import ExactLoss
from .precision.guard import LossScaleGuard
from .precision.master_weights import MasterWeightsPrecision
from .predictions.collector import PredictionCollector
from .predictions.results import Predictions, Results
from .scores.scores import Scores
from .tasks.active import Active
from .tasks.binary import BinaryTask
from .tasks.gather import Gathered, LossShares, gather_losses
from .tasks.loss_task import LossTask
from .tasks.multiclass import MulticlassTask
from .tasks.regression import RegressionTask
from .tasks.row import RowTask
from .tasks.slice_head import SliceAwareHead
from .tasks.task import Task
from .tasks.weighting import UncertaintyWeighting
from .trainer import mixer_link  # noqa: F401 (it lets a TaskMixer learn of its Trainer)
from .trainer.batch_transfer import BatchTransfer
from .trainer.monitor import TransferMonitor
from .trainer.multitask_mixin import MultiTaskMixin
from .trainer.transfer_mixin import TransferMixin

__all__ = [
    "Active",
    "BatchTransfer",
    "BinaryTask",
    "ExactLoss",
    "Gathered",
    "GradientAggregation",
    "LossScaleGuard",
    "LossShares",
    "LossTask",
    "MasterWeightsPrecision",
    "MultiTaskMixin",
    "MulticlassTask",
    "PackedCollate",
    "PredictionCollector",
    "Predictions",
    "RegressionTask",
    "Results",
    "RowTask",
    "Scores",
    "SliceAwareHead",
    "Task",
    "TaskCollator",
    "TaskMixer",
    "TransferMixin",
    "TransferMonitor",
    "UncertaintyWeighting",
    "apply_to_sample",
    "describe_batch",
    "gather_losses",
    "move_to_cpu",
    "move_to_cuda",
    "move_to_device",
]
