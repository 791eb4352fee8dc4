"""A multi-task module's tasks, and the labels of the batch in hand."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from ..batches.lookup import ABSENT, lookup
from ..batches.paths import Parts, literal, parse
from ..tasks.active import ActiveTasks
from ..tasks.gather import Combine, Gathered, gather_losses
from ..tasks.survey import Survey
from ..tasks.task_set import TaskSet
from .namespaces import is_users


class TaskState:
    """Outside a step there is no survey, and every output is needed."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.batch: Any = None
        self.survey: Survey | None = None
        self.expects_batch = False
        self.runs_every_head = False
        self.gather_in_step: Callable[[Any, Any, bool], Gathered] | None = None
        self._offered: Any = None

    @cached_property
    def tasks(self) -> TaskSet:
        return TaskSet(self.module.configure_tasks())

    @cached_property
    def combine(self) -> Combine | None:
        return self.module.combine_losses if is_users("combine_losses", self.module) else None

    def exact_paths(self) -> tuple[Parts, ...]:
        uid = self.module.uid
        return self.tasks.exact_paths() + (() if uid is None else (literal(parse(uid)),))

    def label_roles(self) -> dict[Parts, str]:
        return {literal(t.label): f"the label of task {t.name!r}" for t in self.tasks.tasks}

    def hold(self, batch: Any, survey: Survey | None) -> None:
        self.batch, self.survey, self._offered = batch, survey, None

    def survey_on_host(self, batch: Any) -> None:
        if self.expects_batch:
            self.hold(batch, Survey(self.tasks, batch).watch())

    @torch.compiler.disable
    def offer(self, argument: Any) -> None:
        """Note what `forward` is called with, in case it is a new batch with other labels."""
        self._offered = argument

    def active(self) -> ActiveTasks:
        current = None if self.survey is None else self._current
        return ActiveTasks(lambda: self.tasks, current, self.runs_every_head)

    def gather(self, outputs: Any, batch: Any, log: bool) -> Gathered:
        if self.gather_in_step is not None:
            return self.gather_in_step(outputs, batch, log)
        tasks = self.tasks.tasks
        return gather_losses(tasks, outputs, batch, uid=self.module.uid, combine=self.combine)

    def _current(self, number: int) -> Survey | None:
        if self.survey is None:
            return None
        if self._offered is not self.batch and self._is_a_batch(self._offered):
            self.batch = self._offered
        self._offered = None
        if not self.survey.is_current(self.batch, only=number):
            self.survey = self.survey.again(self.batch)
        return self.survey

    def _is_a_batch(self, offered: Any) -> bool:
        """`forward` may well be given only the inputs."""
        if isinstance(offered, (tuple, list)) and (
            not isinstance(self.batch, (tuple, list))
            or len(offered) != len(self.batch)
            or any(offered is part for part in self.batch)
        ):
            return False
        return any(lookup(offered, task.label) is not ABSENT for task in self.tasks.tasks)
