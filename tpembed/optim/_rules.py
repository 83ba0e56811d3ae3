"""The row optimizers. Each takes tables with `sparse=True`, on a mesh or not."""

import math
from typing import Any, ClassVar

from torch.optim.optimizer import ParamsT

from tpembed.ops.lookup.keyed._updates import Update
from tpembed.optim._base import RowOptimizer


class SparseSGD(RowOptimizer):
    """SGD without momentum: `row -= lr * gradient`."""

    def __init__(self, params: ParamsT, lr: float = 1e-3) -> None:
        super().__init__(params, {"lr": lr})

    def _update(self, group: dict[str, Any], step: int) -> Update:
        return Update("sgd", step, float(group["lr"]))


class SparseAdam(RowOptimizer):
    """The rule of `torch.optim.SparseAdam`: only the listed rows' moments move, and a table has one count of steps."""

    state_dims: ClassVar = {"exp_avg": 2, "exp_avg_sq": 2}

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    def _update(self, group: dict[str, Any], step: int) -> Update:
        beta1, beta2 = map(float, group["betas"])
        rate = float(group["lr"]) * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        return Update("adam", step, rate, float(group["eps"]), (beta1, beta2))


class RowwiseAdagrad(RowOptimizer):
    """Adagrad with one number a row: `sum += mean(gradient ** 2)`, then `row -= lr * gradient / (sqrt(sum) + eps)`."""

    state_dims: ClassVar = {"sum": 1}

    def __init__(
        self, params: ParamsT, lr: float = 1e-2, eps: float = 1e-10, initial_accumulator_value: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "initial_accumulator_value": initial_accumulator_value})

    def _update(self, group: dict[str, Any], step: int) -> Update:
        return Update("adagrad", step, float(group["lr"]), float(group["eps"]))
