"""What the row optimizers share: their step, and state that is at least fp32 and sharded as the table's rows are."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from tpembed._dtypes import math_dtype
from tpembed.distributed._layout import Layout, local
from tpembed.distributed._parameters import own_part, shard_offsets
from tpembed.distributed.tensor._parts import same_layout, whole
from tpembed.distributed.tensor._replaced import current, update_optimizer
from tpembed.distributed.tensor._sharded_tensor import adopt
from tpembed.nn._lookup._row_reuse import watch_optimizer
from tpembed.ops.lookup.keyed._gradients import distinct_rows, lists_rows
from tpembed.ops.lookup.keyed._updates import Update, update_rows


class RowOptimizer(Optimizer):
    """A subclass names its state, and makes each step's `Update` of a group's options."""

    # The dimensions of each state tensor: 2 for a number for each of the table's, and 1 for a number for each row.
    state_dims: ClassVar[dict[str, int]] = {}

    def _update(self, group: dict[str, Any], step: int) -> Update:
        raise NotImplementedError

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_options({**self.defaults, **param_group})
        super().add_param_group(param_group)
        self._take_tables()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_tables()

    def _take_tables(self) -> None:
        for table in self._tables():
            if table.is_leaf:
                # Autograd then keeps the fp32 sums, which could overflow or lose their small terms in 16 bits.
                # A wider table may yet be cast.
                table.grad_dtype = None
        watch_optimizer(self)

    def _tables(self) -> list[Any]:
        return [current(table) for group in self.param_groups for table in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(set_to_none)
        # The base class's profiler range takes longer than this loop.
        for group in self.param_groups:
            for table in group["params"]:
                table.grad = None

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the rows that the gradients list. A row that is listed several times gets one update, of their sum."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        groups = self.param_groups
        tables = [
            (group, each, grad) for group in groups for each in group["params"] if (grad := each.grad) is not None
        ]
        for _, table, grad in tables:
            if not lists_rows(grad):
                raise RuntimeError(
                    f"{type(self).__name__} takes only sparse gradients of rows, but a parameter of shape "
                    f"{tuple(table.shape)} has a dense one; build its table with sparse=True, and give the rest of "
                    "the model to another optimizer"
                )
        with torch.no_grad():
            for each in tables:
                self._step_table(*each)
        return loss

    def _step_table(self, group: dict[str, Any], table: Tensor, grad: Tensor) -> None:
        state = self._state_of(table, group)
        state["step"] += 1
        shard, parts = local(table), [local(state[name]) for name in self.state_dims]
        start = 0 if shard is table else shard_offsets(table)[0]
        update_rows(shard, start, *distinct_rows(grad), parts, self._update(group, state["step"]))
        torch.autograd.graph.increment_version([table, shard])

    def _state_of(self, table: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        state, shard = self.state[table], local(table)
        state.setdefault("step", 0)
        for name in self.state_dims:
            if name not in state:
                local(value := self.empty_state(table, name)).fill_(group.get("initial_accumulator_value", 0))
                state[name] = value
            elif not _fits(local(state[name]), shard, self.state_dims[name]):
                # The table has been moved or cast since the last step.
                state[name] = self._fitted(state[name], table, name)
        return state

    @torch.no_grad()
    def empty_state(self, table: Tensor, name: str) -> Tensor:
        """An uninitialised state tensor for the table. Checkpoints load into it."""
        shard, dims = local(table), self.state_dims[name]
        return _wrapped(shard.new_empty(shard.shape[:dims], dtype=math_dtype(shard.dtype)), table)

    @torch.no_grad()
    def _fitted(self, value: Tensor, table: Tensor, name: str) -> Tensor:
        """`value`, whole or sharded, with the layout, device and dtype that the table's state has."""
        shard, dims = local(table), self.state_dims[name]
        if value.shape != table.shape[:dims]:
            raise ValueError(f"{name} has the shape {tuple(value.shape)}, but its table has {tuple(table.shape)}")
        like: Any = _wrapped(torch.empty(shard.shape[:dims], device="meta"), table)
        if isinstance(value, DTensor) and isinstance(like, DTensor) and same_layout(value, like):
            part = local(value)
        else:
            part = own_part(whole(value), like).clone() if isinstance(like, DTensor) else whole(value)
        return _wrapped(part.to(shard.device, math_dtype(shard.dtype)).contiguous(), table)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As for any optimizer, but the state is not rounded to a 16-bit table's dtype."""
        update_optimizer(self)
        for group in state_dict["param_groups"]:
            _check_options(group)
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        saved = {table: state_dict["state"].get(number) for number, table in zip(numbers, self._tables(), strict=False)}
        for own in filter(None, saved.values()):
            if missing := sorted({"step", *self.state_dims} - own.keys()):
                raise ValueError(f"the state is not a {type(self).__name__}'s: it has {sorted(own)}, but not {missing}")
        state = {
            table: {
                "step": int(own["step"]),
                **{name: self._fitted(own[name], table, name) for name in self.state_dims},
            }
            for table, own in saved.items()
            if own
        }
        super().load_state_dict({**state_dict, "state": {}})
        self.state.update(state)


def _fits(part: Tensor, shard: Tensor, dims: int) -> bool:
    wanted = shard.shape[:dims], shard.device, math_dtype(shard.dtype)
    return (part.shape, part.device, part.dtype) == wanted and part.is_contiguous()


def _wrapped(part: Tensor, table: Tensor) -> Tensor:
    """This rank's rows of a state tensor, sharded as the table's are."""
    if not isinstance(table, DTensor):
        return part
    return adopt(Layout(table.device_mesh).wrap(part, tuple(table.shape[: part.ndim]), 0))


def _check_options(options: dict[str, Any]) -> None:
    for name in ("lr", "eps", "initial_accumulator_value"):
        if not 0 <= options.get(name, 0) < torch.inf:
            raise ValueError(f"{name} must be finite and not negative, not {options[name]}")
    if len(betas := options.get("betas", (0, 0))) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers in [0, 1), not {betas}")
    for name in ("weight_decay", "momentum", "maximize"):
        if options.get(name):
            raise ValueError(f"the row optimizers have no {name}, but a parameter group sets it")
