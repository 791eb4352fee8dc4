"""Publishing figures without `self.log`.

That costs too much for hundreds of keys, waits for the device, and pairs the ranks' values by
their order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ...patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def is_logging_step(trainer: Trainer) -> bool:
    return trainer._logger_connector.should_update_logs or bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def callback_metrics(trainer: Trainer) -> dict[str, Any]:
    """The dict itself. The public property first recomputes all that `self.log` holds."""
    return trainer._logger_connector._callback_metrics


def progress_bar_metrics(trainer: Trainer) -> dict[str, Any]:
    return trainer._logger_connector._progress_bar_metrics


def keys_logged_by_user(trainer: Trainer) -> set[str]:
    """The keys that `self.log` has been given in the running loop."""
    metas = [result.meta for result in (trainer._results or {}).values()]
    return {m.name for m in metas if m.dataloader_idx is None or not m.add_dataloader_idx}


def leave_out_of_means(loop: Any, patches: Patches, is_left_out: Callable[[], bool]) -> None:
    """Have `self.log` weigh a value by a batch size of 0, while `is_left_out` says so."""
    stock = loop._results._extract_batch_size
    patches.set(loop._results, "_extract_batch_size", lambda *a: 0 if is_left_out() else stock(*a))


def add_evaluation_results(trainer: Trainer, metrics: Mapping[str, Any]) -> None:
    """From an epoch-end hook: have the loop log, print and return `metrics`."""
    trainer._logger_connector._logged_metrics.update(metrics)
    loop: Any = trainer._active_loop
    for results in loop._logged_outputs:
        results.update(metrics)


def add_to_next_log(trainer: Trainer, metrics: Mapping[str, Any]) -> None:
    """From the end of a training epoch or logging step: send `metrics` with Lightning's own.

    So they land in the same row, at the user's `self.log("step", ...)` if there is one, though a
    later hook log it. A key that the user logs too keeps the user's value.
    """
    connector = trainer._logger_connector
    connector._logged_metrics.update(metrics)
    if not isinstance(connector.log_metrics, _NextLog):
        vars(connector)["log_metrics"] = _NextLog(connector)
    vars(connector)["log_metrics"].metrics.update(metrics)


def drop_next_log(trainer: Trainer) -> None:
    """After an exception, there is no next log."""
    if isinstance(waiting := trainer._logger_connector.log_metrics, _NextLog):
        waiting.step_aside()


class _NextLog:
    """Stands in for the connector's `log_metrics` for one call."""

    def __init__(self, connector: Any) -> None:
        self.metrics: dict[str, Any] = {}
        self._connector, self._replaced = connector, vars(connector).get("log_metrics")
        self._log_metrics = connector.log_metrics

    def __call__(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self._connector.trainer.training:  # and not a test that a callback has begun
            self.step_aside()
            metrics = {**self.metrics, **metrics}
        self._log_metrics(metrics, step)

    def step_aside(self) -> None:
        del self._connector.log_metrics
        if self._replaced is not None:
            self._connector.log_metrics = self._replaced
