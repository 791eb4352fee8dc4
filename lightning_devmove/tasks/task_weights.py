"""Keeping in a checkpoint the weights of tasks that were changed in training."""

from __future__ import annotations

from typing import Any

from .task_set import TaskSet

STATE_VERSION = 1
_KEY = "devmove_task_weights"


class TaskWeights:
    """A weight that was never changed is not stored, so it follows the code that resumes."""

    def __init__(self, tasks: TaskSet) -> None:
        self._tasks = tasks

    def save(self, checkpoint: dict[str, Any]) -> None:
        pairs = zip(self._tasks.tasks, self._tasks.first_weights)
        changed = {
            task.name: {"first": first, "current": task.weight}
            for task, first in pairs
            if not task.weight == first == task._given_weight
        }
        if changed:
            checkpoint[_KEY] = {"version": STATE_VERSION, "tasks": changed}

    def load(self, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get(_KEY, {"version": STATE_VERSION, "tasks": {}})
        if state["version"] != STATE_VERSION:
            raise ValueError(
                f"The tasks' weights must be of version {STATE_VERSION}. Found {state['version']}."
            )
        first_weights = self._tasks.first_weights
        for number, task in enumerate(self._tasks.tasks):
            unchanged = dict.fromkeys(("first", "current"), first_weights[number])
            stored = state["tasks"].get(task.name, unchanged)
            task.weight, first_weights[number] = stored["current"], stored["first"]


def save_weights(module: Any, checkpoint: dict[str, Any]) -> None:
    """Those of the module's latest fit, if it has had one."""
    if (weights := vars(module).get("_devmove_weights")) is not None:
        weights.save(checkpoint)
