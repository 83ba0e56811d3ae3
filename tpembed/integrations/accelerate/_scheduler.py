"""A learning-rate schedule that counts replicas."""

from typing import Any

from accelerate.scheduler import AcceleratedScheduler


class ReplicaScheduler(AcceleratedScheduler):
    """Advances the schedule once for each replica. Accelerate counts every process, but TP peers share one batch."""

    def __init__(self, stock: AcceleratedScheduler, replicas: int) -> None:
        super().__init__(stock.scheduler, stock.optimizers, stock.step_with_optimizer, split_batches=True)
        self._repeats = replicas if stock.step_with_optimizer and not stock.split_batches else 1

    def step(self, *args: Any, **kwargs: Any) -> None:
        for _ in range(self._repeats if self.gradient_state.sync_gradients else 1):
            # Padded last batches can carry OneCycleLR past its end, where it raises.
            if not hasattr(self.scheduler, "total_steps") or self.scheduler.last_epoch < self.scheduler.total_steps:
                super().step(*args, **kwargs)
