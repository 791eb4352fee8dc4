"""Task weights that are learnt."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .gather import LossShares
from .task import Task


class UncertaintyWeighting(nn.Module):
    """A module that weights each task by its learnt precision (Kendall, Gal and Cipolla, 2018).

    A step's loss is the sum of `exp(-s) * loss + s` over the tasks that have labels in it, where
    each task's `s` starts at 0. Call this from `MultiTaskMixin.combine_losses`, and give its
    parameters to the optimizer.

    Args:
        tasks: The tasks, or their names. Each column has a weight of its own.

    Example:
        >>> import torch
        >>> from lightning_devmove import RegressionTask, UncertaintyWeighting, gather_losses
        >>> tasks = [RegressionTask("y", columns=["clean", "noisy"])]
        >>> weighting, batch = UncertaintyWeighting(tasks), {"y": torch.tensor([[1.0, 3.0]])}
        >>> gather_losses(tasks, torch.zeros(1, 2), batch, combine=weighting).loss.backward()
        >>> torch.optim.SGD(weighting.parameters(), lr=0.1).step()
        >>> {name: round(weight, 2) for name, weight in weighting.weights().items()}
        {'y/clean': 1.0, 'y/noisy': 0.45}
    """

    def __init__(self, tasks: Iterable[Task | str]) -> None:
        super().__init__()
        names = [n for task in tasks for n in ((task,) if isinstance(task, str) else task.names)]
        self._numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        # One parameter each: in a vector, an idle task's entry would get a zero gradient, and
        # with it the optimizer's decay and momentum.
        self.log_variances = nn.ParameterList(nn.Parameter(torch.zeros(())) for _ in self._numbers)
        self.register_load_state_dict_pre_hook(_fit_stored_shapes)

    def forward(self, shares: LossShares) -> Tensor:
        """Combine the tasks' losses by their learnt weights.

        Args:
            shares: What `combine_losses` was given.

        Returns:
            This batch's part of the step's loss, as a tensor with no dimensions.
        """
        if unknown := [name for name in shares.names if name not in self._numbers]:
            raise ValueError(
                f"UncertaintyWeighting must be given every task. It lacks {unknown[0]!r}."
            )
        # Indexing a ParameterList is slow, but FSDP may have taken its parameters out of it.
        parameters = list(self.log_variances.parameters())
        if len(parameters) != len(self._numbers):
            parameters = list(self.log_variances)
        chosen = torch.stack([parameters[self._numbers[name]] for name in shares.names])
        chosen = chosen.view(-1).to(shares.losses.dtype)
        return (shares.losses * (-chosen).exp() + shares.fractions * chosen).sum()

    def weights(self) -> dict[str, float]:
        """Return each task's current weight, `exp(-s)`, by name."""
        values = torch.stack(list(self.log_variances)).detach().view(-1).float().neg().exp()
        return dict(zip(self._numbers, values.tolist()))

    def _make_shardable(self) -> None:
        """FSDP refuses a parameter without dimensions. Elsewhere, optimizers' states have none."""
        for parameter in self.log_variances.parameters():
            if not parameter.ndim:
                parameter.data = parameter.data.view(1)


def _fit_stored_shapes(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A state that was saved without sharding loads into parameters that were made shardable."""
    for name, parameter in module.named_parameters():
        stored = state.get(prefix + name)
        if isinstance(stored, Tensor) and not stored.ndim and parameter.ndim:
            state[prefix + name] = stored.view(1)
