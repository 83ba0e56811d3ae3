"""A learning-rate schedule that counts replicas."""

import copy
import math
import warnings
from collections.abc import Callable
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau

_PACE = "tpembed_pace"


class ReplicaScheduler(AcceleratedScheduler):
    """Advances the schedule once for each replica. Accelerate counts every process, but TP peers share one batch."""

    def __init__(
        self, stock: AcceleratedScheduler, replicas: int, samples_a_step: Callable[[], int | None] = lambda: None
    ) -> None:
        super().__init__(stock.scheduler, stock.optimizers, stock.step_with_optimizer, split_batches=True)
        self._repeats = replicas if stock.step_with_optimizer and not stock.split_batches else 1
        self._samples_a_step = samples_a_step

    def step(self, *args: Any, **kwargs: Any) -> None:
        for _ in range(self._repeats if self.gradient_state.sync_gradients else 1):
            if not self._has_ended():
                super().step(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), _PACE: {"repeats": self._repeats, "samples": self._samples_a_step()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """At another number of replicas, run the script's own schedule up to where the saved one had come."""
        saved = dict(state_dict)
        pace = saved.pop(_PACE, {"repeats": self._repeats})
        if pace["repeats"] == self._repeats or isinstance(self.scheduler, ReduceLROnPlateau):
            super().load_state_dict(saved)
            return
        # A script may measure its schedule in steps or in batches, and only the saved learning rate tells which.
        # Where both fit, a step that has kept its size points to steps.
        same_batches = _position(saved)
        same_steps = round(same_batches * self._repeats / pace["repeats"])
        kept_size = pace["samples"] == self._samples_a_step()
        start = copy.deepcopy(self.scheduler.state_dict())
        for position in (same_steps, same_batches) if kept_size else (same_batches, same_steps):
            self._run(copy.deepcopy(start), position)
            rates = zip(self._groups, saved["_last_lr"], strict=True)
            if all(math.isclose(group["lr"], rate, rel_tol=0.01) for group, rate in rates):
                return
        raise ValueError(
            f"the schedule was saved with {pace['repeats']} replica(s), and with {self._repeats} it does not go on "
            f"from the saved learning rate {saved['_last_lr']}; multiply its lengths in steps by "
            "accelerator.num_processes, or resume with as many replicas"
        )

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self.scheduler.optimizer.param_groups

    def _has_ended(self) -> bool:
        """Padded last batches can carry OneCycleLR past its end, where it raises."""
        return hasattr(self.scheduler, "total_steps") and self.scheduler.last_epoch >= self.scheduler.total_steps

    def _run(self, start: dict[str, Any], end: int) -> None:
        steps = end - _position(start)
        self.scheduler.load_state_dict(start)
        for group, rate in zip(self._groups, self.scheduler.get_last_lr(), strict=True):
            group["lr"] = rate
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(steps):
                if not self._has_ended():
                    self.scheduler.step()


def _position(state: dict[str, Any]) -> int:
    """A `ChainedScheduler` keeps none of its own."""
    return state["last_epoch"] if "last_epoch" in state else _position(state["_schedulers"][0])
