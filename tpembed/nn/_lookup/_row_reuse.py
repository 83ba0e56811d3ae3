"""Making a keyed table's freed rows start afresh, and knowing which rows still await a gradient."""

import sys
import traceback
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tpembed._process_hook import ProcessHook
from tpembed.distributed._layout import local
from tpembed.distributed._parameters import shard_offsets
from tpembed.distributed.tensor._replaced import current
from tpembed.ops.lookup.keyed._gradients import listed_rows, lists_rows, without_rows
from tpembed.ops.lookup.keyed._index import mix
from tpembed.ops.lookup.keyed._read import keeps_graph

# Optimizer state that does not start at zero: the option that gives its first value, or `None` for the weight itself.
_FIRST_VALUES = {"sum": "initial_accumulator_value", "step_size": "lr", "average": None, "ax": None}
_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
# Those with freed rows that their weight's optimizer has yet to hear of.
_waiting: "weakref.WeakKeyDictionary[RowReuse, Tensor]" = weakref.WeakKeyDictionary()


class Use:
    """A call whose backward pass may yet run. Its autograd graph keeps it alive."""

    def __init__(self, rows: Tensor) -> None:
        self.rows: Tensor | None = rows
        self.freed: list[Tensor] = []

    def forget(self, freed: Tensor) -> None:
        if self.rows is not None and len(freed):
            # A dense backward pass has saved these rows, and gives -1 no gradient.
            self.rows.data.masked_fill_(torch.isin(self.rows, freed), -1)
            self.freed.append(freed)

    def without_freed(self, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if not self.freed:
            return rows, values
        kept = ~torch.isin(rows, torch.cat(self.freed))
        return rows[kept], values[kept]

    def finish(self, *_: object) -> None:
        """Call it in the backward pass."""
        if not keeps_graph():
            self.rows = None


class RowReuse:
    """One table's record of what refers to its rows."""

    def __init__(self) -> None:
        self._uses: weakref.WeakSet[Use] = weakref.WeakSet()
        # This rank's rows that were freed before any optimizer was seen. One may have loaded state for them.
        self._freed_unseen: Tensor | None = None
        self._hook = ProcessHook.hold(register_optimizer_step_pre_hook, watch_optimizer)

    def use(self, rows: Tensor) -> Use:
        self._uses.add(use := Use(rows))
        return use

    def keep_if_recomputed(self, rows: Tensor) -> None:
        """Tie the rows to any autograd function around this call, as reentrant checkpointing is.

        The call then has no graph of its own until the backward pass repeats it, and only the stack shows the function.
        """
        # Within such a function, unlike under `no_grad`, forward-mode AD is off too.
        if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
            return
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
                node: Any = frame.f_locals.get(frame.f_code.co_varnames[0])
                if isinstance(node, BackwardCFunction):
                    node.register_hook(self.use(rows).finish)

    def check_not_recomputing_removed(self) -> None:
        """Call it before inserting keys: a call that checkpointing repeats would bring removed ones back."""
        if torch._C._current_graph_task_id() >= 0 and any(use.freed and use.rows is not None for use in self._uses):
            raise RuntimeError(
                "activation checkpointing is repeating a call of a keyed table, but some of its keys have been removed "
                "since; call remove after the backward pass, or keep the table outside the checkpoint"
            )

    def awaited(self, weight: Tensor, own: Tensor) -> Tensor:
        """The sorted rows that await a gradient or hold one, as far as this rank knows, with those in `own`."""
        parts = [own, *(use.rows for use in self._uses if use.rows is not None)]
        if weight.is_leaf and (grad := weight.grad) is not None:
            parts.append(listed_rows(grad)[0] if lists_rows(grad) else _nonzero_rows(grad))
        rows = torch.cat([each.reshape(-1).long() for each in parts]).unique()
        return rows[rows >= 0]

    @torch.inference_mode(False)
    @torch.no_grad()
    def drop_gradients(self, weight: Tensor, rows: Tensor) -> None:
        """Discard what these rows have in `weight.grad`, and what earlier calls would yet add to them."""
        for use in self._uses:
            use.forget(rows)
        if weight.is_leaf and (grad := weight.grad) is not None:
            if lists_rows(grad):
                weight.grad = without_rows(grad, rows)
            else:
                local(grad).index_fill_(0, _own(grad, rows)[0], 0)

    @torch.inference_mode(False)
    @torch.no_grad()
    def restart(self, weight: Tensor, rows: Tensor, keys: Tensor, std: float) -> None:
        """Draw these rows again, and reset their optimizer state. `keys` have just left them."""
        # Through `data`, since a pending backward pass may have saved the shard for other rows.
        shard, (own, owned) = local(weight).data, _own(weight, rows)
        if not shard.is_floating_point():
            shard.index_fill_(0, own, 0)
            return
        # Seeded by the keys, so that all ranks draw alike, and so does a resumed run.
        generator = torch.Generator(shard.device).manual_seed(int(mix(keys + 1).sum()))
        fresh = shard.new_empty((len(rows), shard.shape[1]), dtype=torch.float32).normal_(std=std, generator=generator)
        shard[own] = fresh[owned].to(shard.dtype)
        if not any([_restart_state(optimizer, weight, own) for optimizer in _optimizers]):
            if self._freed_unseen is None:
                self._freed_unseen = shard.new_zeros(len(shard), dtype=torch.bool)
            self._freed_unseen = self._freed_unseen.to(shard.device).index_fill_(0, own, True)
            _waiting[self] = weight

    def forget_freed(self) -> None:
        """For a table that has loaded other rows."""
        self._freed_unseen = None

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer, weight: Tensor) -> None:
        if self._freed_unseen is not None:
            _restart_state(optimizer, weight, self._freed_unseen.nonzero().squeeze(1).to(weight.device))
        self._freed_unseen = None


@torch.compiler.disable
def watch_optimizer(optimizer: Optimizer, *_: object) -> None:
    """From now on, reset the optimizer's state for a row as soon as a keyed table frees that row."""
    _optimizers.add(optimizer)
    for reuse, weight in list(_waiting.items()) if _waiting else ():
        if _group_of(optimizer, weight := current(weight)) is not None:
            reuse.before_step(optimizer, weight)
            del _waiting[reuse]


def _own(tensor: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the rows that this rank holds, numbered within its shard, and which of them they are."""
    rows = rows - shard_offsets(tensor)[0]
    owned = (rows >= 0) & (rows < len(local(tensor)))
    return rows[owned], owned


def _group_of(optimizer: Optimizer, weight: Tensor) -> dict[str, Any] | None:
    return next((group for group in optimizer.param_groups if any(each is weight for each in group["params"])), None)


def _restart_state(optimizer: Optimizer, weight: Tensor, own: Tensor) -> bool:
    """Reset the state of these rows of this rank's shard. Returns whether the optimizer holds the weight."""
    if (group := _group_of(optimizer, weight)) is None:
        return False
    state, shard = optimizer.state.get(weight, {}), local(weight)
    for name, value in state.items():
        if not isinstance(value, Tensor) or value.shape[:1] != weight.shape[:1]:
            continue
        if lists_rows(value):
            state[name] = without_rows(value, own + shard_offsets(weight)[0])
        elif len(part := local(value).data) == len(shard):
            option = _FIRST_VALUES.get(name, "")
            part[own] = shard[own].to(part.dtype) if option is None else float(group.get(option, 0))
    return True


@torch.no_grad()
def _nonzero_rows(grad: Tensor) -> Tensor:
    return local(grad).any(1).nonzero().squeeze(1) + shard_offsets(grad)[0]
