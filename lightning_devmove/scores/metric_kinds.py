"""What torchmetrics' own metrics need in order to be right: their inputs, shapes and labels."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from torchmetrics import Metric, classification, regression, retrieval, text

from ..tasks.shapes import Shape
from ..tasks.task import Task, is_built_in

_CURVES = (
    classification.BinaryPrecisionRecallCurve,  # the base of AUROC and all else that ranks
    classification.MulticlassPrecisionRecallCurve,
)
_BY_ORDER_ALONE = (
    classification.BinaryAUROC,
    classification.BinaryAveragePrecision,
    classification.MultilabelAUROC,
    classification.MultilabelAveragePrecision,
)
_COUNT_HITS = (
    classification.BinaryStatScores,
    classification.MulticlassStatScores,
    classification.BinaryConfusionMatrix,
    classification.MulticlassConfusionMatrix,
    classification.MulticlassExactMatch,
)
# These take a small spread for none at all, though a change of units should not move them.
_UNITLESS = (regression.R2Score, regression.PearsonCorrCoef, regression.RelativeSquaredError)
_NEEDS_SPREAD = (
    *_UNITLESS,
    regression.SpearmanCorrCoef,
    regression.KendallRankCorrCoef,
    regression.ExplainedVariance,
)
# The regression metrics that give the same on a label of any shape as on its flat list.
_FLAT_REGRESSION = (
    regression.MeanSquaredError,
    regression.MeanAbsoluteError,
    regression.MeanSquaredLogError,
    regression.MeanAbsolutePercentageError,
    regression.SymmetricMeanAbsolutePercentageError,
    regression.WeightedMeanAbsolutePercentageError,
    regression.MinkowskiDistance,
    regression.TweedieDevianceScore,
    regression.CriticalSuccessIndex,
)
_COUNT_TRUE_NEGATIVES = ("Specificity", "NegativePredictiveValue", "StatScores")
_NEED_WHOLE_ROWS = ("audio", "detection", "image", "multimodal", "segmentation", "shape", "text")


class Form(Enum):
    """How a metric is shown a task's outputs."""

    PROBABILITIES = auto()
    # Probabilities in float64, which do not tie where the logits differ.
    UNTIED = auto()
    # Positive numbers in the scores' order. Retrieval casts to float32, and drops what is not.
    RELEVANCE = auto()
    # The untied sigmoid of whatever a task by row gives, for a metric that needs only the order.
    SQUASHED = auto()
    # Logits if there are any, or else probabilities.
    ORDER = auto()
    # Logits with a leading dimension of 1, as a language model gives them.
    SEQUENCE_LOGITS = auto()
    # What the user's own `predictions` gives.
    PREDICTIONS = auto()
    # Values and labels in units so small that no epsilon matters.
    ENLARGED = auto()


def form_for(metric: Metric, task: Task) -> Form:
    forms = {_form_for_one(part, task) for part in _innermost(metric)}
    return forms.pop() if len(forms) == 1 else Form.PROBABILITIES


def ranks_all_columns_at_once(metric: Any, task: Task) -> bool:
    """Whether `ranking` gives this very metric."""
    if type(metric) not in (classification.BinaryAUROC, classification.BinaryAveragePrecision):
        return False
    options = metric.thresholds, getattr(metric, "max_fpr", None)
    is_plain = all(option is None for option in options) and metric.ignore_index not in (0, 1)
    return is_plain and task._is_binary


def why_unsuited(metric: Any, task: Task, positions: Shape) -> str | None:
    """Why one column's flat list of entries would not give what torchmetrics gives on the whole."""
    if task._is_by_row or not isinstance(metric, Metric):
        return None
    for part in filter(is_torchmetrics_own, _innermost(metric)):
        name, domain = type(part).__name__, type(part).__module__.split(".")[1]
        if isinstance(part, text.Perplexity):
            continue
        if domain in _NEED_WHOLE_ROWS:
            return f"{name} needs whole rows. Give it to a RowTask"
        if task._is_always_vectors:
            continue
        gets_all_classes = task._has_logits and form_for(metric, task) is not Form.PREDICTIONS
        if name.startswith("Binary") and gets_all_classes and not task._is_binary:
            return f"{name} takes one probability for each label. Use a Multiclass metric"
        if name.startswith("Multilabel") or getattr(part, "num_outputs", 1) > 1:
            return (
                f"{name} takes several columns at once. Name the task's columns and give it a "
                "metric for one, such as BinaryAUROC() or R2Score(); or use a RowTask"
            )
        row_shape = positions[1:] if task.columns is None else positions[1:-1]
        if any(size != 1 for size in row_shape) and not _is_same_when_flat(part, domain):
            return (
                f"{name} depends on the label's shape, {list(positions)}. To score each entry of "
                "its last dimension apart, pass columns=; for whole rows, use a RowTask; and for "
                "one flat list, pass a function such as scikit-learn's"
            )
    return None


def classes_needed(metric: Any) -> int:
    """How many different labels a column needs for the metric to be defined.

    torchmetrics scores an AUROC without one of its classes as 0, which would drag means down.
    """
    needed = 1
    for part in parts_of(metric):
        if isinstance(part, classification.BinaryAveragePrecision):
            continue
        if isinstance(part, _CURVES) and getattr(part, "average", None) != "weighted":
            needed = max(needed, getattr(part, "num_classes", 2))
        elif isinstance(part, (*_CURVES, *_NEEDS_SPREAD)):
            needed = max(needed, 2)
    return needed


def needs_a_positive(metric: Any) -> bool:
    return any(isinstance(p, classification.BinaryAveragePrecision) for p in parts_of(metric))


def dims_of_classes(metric: Any) -> int:
    """How many leading dimensions of its value may be by class."""
    if isinstance(metric, classification.MulticlassConfusionMatrix):
        return 2 if type(metric).compute is classification.MulticlassConfusionMatrix.compute else 1
    average = getattr(metric, "average", None) if isinstance(metric, Metric) else None
    return 1 if average in (None, "none") else 0


def classes_to_pad_to(metric: Metric) -> int:
    """Its number of classes, if those that a batch lacks leave its value alone; or else 0."""
    parts = _innermost(metric)
    for part in parts:
        counts_negatives = type(part).__name__.endswith(_COUNT_TRUE_NEGATIVES)
        if counts_negatives or not is_torchmetrics_own(part):
            return 0
    return max(getattr(part, "num_classes", None) or 0 for part in parts)


def unsuited_metric(
    task: Task, name: str, preds: Any, golds: Any, keywords: Mapping[str, Any], error: Exception
) -> ValueError:
    def shape(items: Any) -> str:
        return str(list(items.shape)) if hasattr(items, "shape") else f"(a list of {len(items)})"

    if task._is_by_row:
        given = f"predictions {shape(preds)} and golds {shape(golds)}, the labelled rows"
    else:
        given = f"probabilities {shape(preds)} and labels {shape(golds)}, one column's entries"
    if keywords:
        given += ", with " + " and ".join(f"{key} {shape(one)}" for key, one in keywords.items())
    hint = ""
    if lists := [key for key, one in keywords.items() if isinstance(one, list)]:
        hint = f" If it needs {lists[0]} as numbers, give that field as a tensor."
    elif not task._is_by_row and preds.ndim > golds.ndim:
        if task._takes_several_outputs:
            hint = " To pick one of each label's outputs, override `predictions`."
        elif not is_built_in(type(task).predictions):
            hint = (
                " Only metrics that count hits get your `predictions`, so pass a function that "
                "makes them from the probabilities."
            )
    return task.error(f"metric {name!r} must accept {given}.{hint} It raised: {error}")


def parts_of(metric: Any) -> list[Metric]:
    """A metric and those that it wraps. A function has none."""
    modules = metric.modules() if isinstance(metric, Metric) else ()
    return [part for part in modules if isinstance(part, Metric)]


def is_torchmetrics_own(metric: Metric) -> bool:
    return type(metric).__module__.startswith("torchmetrics.")


def _innermost(metric: Metric) -> list[Metric]:
    return [part for part in parts_of(metric) if len(parts_of(part)) == 1]


def _form_for_one(metric: Metric, task: Task) -> Form:
    if isinstance(metric, _UNITLESS):
        return Form.ENLARGED
    if isinstance(metric, retrieval.base.RetrievalMetric):
        return Form.RELEVANCE
    if task._is_by_row:
        goes_by_order = isinstance(metric, _BY_ORDER_ALONE) and metric.thresholds is None
        return Form.SQUASHED if goes_by_order else Form.PROBABILITIES
    if isinstance(metric, text.Perplexity):
        return Form.SEQUENCE_LOGITS
    if task._has_logits and isinstance(metric, _CURVES) and metric.thresholds is None:
        return Form.UNTIED
    if isinstance(metric, _COUNT_HITS) and not is_built_in(type(task).predictions):
        has_own_rule = getattr(metric, "threshold", 0.5) != 0.5 or getattr(metric, "top_k", 1) != 1
        return Form.PROBABILITIES if has_own_rule else Form.PREDICTIONS
    return Form.PROBABILITIES


def _is_same_when_flat(metric: Metric, domain: str) -> bool:
    if domain == "classification":
        is_by_row = getattr(metric, "multidim_average", "global") != "global"
        return not is_by_row and not isinstance(metric, classification.MulticlassExactMatch)
    return domain == "retrieval" or isinstance(metric, _FLAT_REGRESSION)
