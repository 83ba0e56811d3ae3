"""Averaging gradients over the data-parallel replicas, in place of FSDP's own reduction.

Between backward passes, all that has been accumulated is in the parameters' `grad`, where `zero_grad` reaches it. So
every pass reduce-scatters over `dp_shard`. `no_sync` skips the all-reduce over `dp_replicate`, and leaves gradients
of the class `PartialGradient`.

Replicas may use different parameters. They all-reduce the layers in one fixed order, with zeros for what they did not
use, and then agree on the parameters that none of them used, which get no gradient.
"""

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tpembed._process_hook import ProcessHook
from tpembed.distributed._calls import reduce_scatter_into
from tpembed.distributed._layout import local
from tpembed.distributed._mesh import DATA_DIMS, data_dims, mesh_device
from tpembed.distributed.tensor._replaced import current
from tpembed.training._fsdp._buckets import Bucket, Place, Slot
from tpembed.training._fsdp._lockstep import Lockstep
from tpembed.training._fsdp._partial_gradient import PartialGradient, set_grad

_PROBLEM = (
    "data-parallel replicas are out of step. They must freeze the same parameters and run as many backward passes "
    "outside no_sync, so a pass that fails on one ends the job. To skip layers on some replicas, use dp_shard=1"
)
# All-reduces that may run while the backward pass goes on. Each holds a layer's gradients.
_MOST_IN_FLIGHT = 2
# The models whose last backward pass was inside `no_sync`, in that order.
_unaveraged: "weakref.WeakKeyDictionary[Averaging, None]" = weakref.WeakKeyDictionary()


class Averaging:
    """What lasts from one backward pass to the next. `buckets` are in the order in which they are all-reduced."""

    def __init__(self, mesh: DeviceMesh, buckets: Sequence[Bucket], dtype: torch.dtype | None) -> None:
        self.buckets, self.dtype, self.device = buckets, dtype, mesh_device(mesh)
        groups = {dim: mesh.get_group(dim) for dim in data_dims(mesh)}
        self.replicas, self.shards = (
            Lockstep(groups[dim], self.device, _PROBLEM) if dim in groups and groups[dim].size() > 1 else None
            for dim in DATA_DIMS
        )
        ranks = self.shards.size if self.shards else 1
        self.places = {slot: Place.of(slot, ranks) for bucket in buckets for slot in bucket.slots}
        #: Those whose gradient is there only because another replica may have one.
        self.fillers: set[Slot] = set()
        self._step_hook: ProcessHook | None = None

    def average_before_next_step(self) -> None:
        _unaveraged[self] = None
        self._step_hook = ProcessHook.hold(register_optimizer_step_pre_hook, _average_before_step)


def _average_before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Complete an accumulation whose last pass was inside `no_sync`, as at the end of an epoch."""
    if _unaveraged and torch._C._current_graph_task_id() == -1:
        stepped = {id(current(parameter)) for group in optimizer.param_groups for parameter in group["params"]}
        for averaging in list(_unaveraged):
            if any(id(slot.parameter) in stepped for slot in averaging.places):
                Reduction(averaging, sync=True, expected=(), calls_hooks=False).finish()


@dataclass
class _Transfer:
    bucket: Bucket
    flat: torch.Tensor
    work: Any


class Reduction:
    """One backward pass's gradients on their way to `grad`. If the pass fails, they go with this object.

    A bucket's gradients are held as one flat tensor of this rank's shards.

    Args:
        expected: The buckets that may get gradients. The all-reduces do not wait for the others.
        calls_hooks: Run the parameters' post-accumulate hooks.
    """

    def __init__(self, averaging: Averaging, sync: bool, expected: Collection[Bucket], calls_hooks: bool) -> None:
        self._owner, self._expected, self._calls_hooks = averaging, expected, calls_hooks
        self._shards, self._replicas = averaging.shards, averaging.replicas if sync else None
        self._stays_partial = averaging.replicas is not None and not sync
        unaveraged = averaging in _unaveraged
        self._members = {
            bucket: members
            for bucket in averaging.buckets
            if (members := [slot for slot in bucket.slots if _takes_part(slot.parameter, unaveraged)])
        }
        self._queue = deque(self._members if self._replicas or self._stays_partial else ())
        self._scatter: _Transfer | None = None
        self._waiting: dict[Bucket, torch.Tensor] = {}
        self._in_flight: deque[_Transfer] = deque()
        self._used: set[Slot] = set()
        # Results for parameters that perhaps no replica has used.
        self._unsure: list[tuple[Slot, torch.Tensor]] = []
        # Earlier gradients, taken out of `grad` while they travel. Autograd may put a weight penalty's there meanwhile.
        self._taken: dict[Slot, torch.Tensor] = {}

    @torch.no_grad()
    def add(self, bucket: Bucket, gradients: dict[Slot, torch.Tensor]) -> None:
        """Take this rank's gradients of some of the bucket's gathered parameters. It empties the dict."""
        members = self._members.get(bucket, [])
        if not (used := [slot for slot in members if slot in gradients]):
            return
        self._used.update(used)
        self._owner.fillers.difference_update(used)
        if not (self._shards or self._replicas) and all(slot.parameter.grad is not None for slot in members):
            # Nothing travels and nothing is allocated, so no flat tensor is needed.
            self._store(bucket, [gradients.pop(slot, None) for slot in members])
            return
        self._finish_scatter()
        rows = self._flatten(members, gradients)
        gradients.clear()
        if self._shards is None:
            self._receive(bucket, rows[0])
            return
        self._announce(self._shards, bucket)
        flat = torch.empty_like(rows[0])
        work = reduce_scatter_into(flat, rows.view(-1), dist.ReduceOp.AVG, self._shards.group, async_op=True)
        self._scatter = _Transfer(bucket, flat, work)

    @torch.no_grad()
    def finish(self) -> None:
        self._finish_scatter()
        if self._stays_partial:
            # Every replica gets the same set of gradients, so that their norms, say, are matching collectives.
            for bucket in self._queue:
                self._store(bucket, [None] * len(self._members[bucket]))
            self._owner.average_before_next_step()
            if self._shards:
                self._shards.check("end a backward pass")
            return
        self._all_reduce_in_order(self._queue)
        if self._shards or self._replicas:
            self._all_reduce_in_order(deque(self._settle_unsure()))
        self._owner.fillers.clear()
        _unaveraged.pop(self._owner, None)

    def abandon(self) -> None:
        """Give back what earlier passes had accumulated."""
        for slot, earlier in self._taken.items():
            set_grad(slot.parameter, earlier)

    def _flatten(self, members: list[Slot], gradients: dict[Slot, torch.Tensor]) -> torch.Tensor:
        """A row for each `dp_shard` rank, with its shards of all the members."""
        parts = [gradients.get(slot) for slot in members]
        dtypes = {part.dtype for part in parts if part is not None}
        common = dtypes.pop() if len(dtypes) == 1 else self._dtype(members)
        filled = [
            torch.zeros(slot.gathered_shape, dtype=common, device=self._owner.device)
            if part is None
            else (part if part.dtype == common else part.to(common))
            for slot, part in zip(members, parts, strict=True)
        ]
        ranks = self._shards.size if self._shards else 1
        rows = filled[0].new_empty(ranks, self._size(members), dtype=self._dtype(members))
        return torch._chunk_cat(filled, 0, ranks, out=rows)

    def _finish_scatter(self) -> None:
        if (scatter := self._scatter) is not None:
            self._scatter = None
            scatter.work.wait()
            self._receive(scatter.bucket, scatter.flat)

    def _receive(self, bucket: Bucket, flat: torch.Tensor) -> None:
        if self._replicas is None:
            self._store_flat(bucket, flat)
            return
        self._waiting[bucket] = self._waiting[bucket].add_(flat) if bucket in self._waiting else flat
        while self._queue and (self._queue[0] in self._waiting or self._queue[0] not in self._expected):
            self._start_all_reduce(self._queue.popleft())

    def _all_reduce_in_order(self, buckets: deque[Bucket]) -> None:
        while buckets:
            self._start_all_reduce(buckets.popleft())
        while self._in_flight:
            self._finish_all_reduce()

    def _start_all_reduce(self, bucket: Bucket) -> None:
        assert self._replicas is not None
        members = self._members[bucket]
        if (flat := self._waiting.pop(bucket, None)) is None:
            flat = torch.zeros(self._size(members), dtype=self._dtype(members), device=self._owner.device)
        # What has been accumulated goes along. Averaging does not change the part of it that is an average already.
        for slot, part in zip(members, self._split(members, flat), strict=True):
            if (earlier := slot.parameter.grad) is not None:
                part.add_(local(earlier))
                self._taken[slot] = earlier
                set_grad(slot.parameter, None)
                if slot not in self._owner.fillers:
                    self._used.add(slot)
        self._announce(self._replicas, bucket)
        work = dist.all_reduce(flat, dist.ReduceOp.AVG, self._replicas.group, async_op=True)
        self._in_flight.append(_Transfer(bucket, flat, work))
        if len(self._in_flight) > _MOST_IN_FLIGHT:
            self._finish_all_reduce()

    def _finish_all_reduce(self) -> None:
        transfer = self._in_flight.popleft()
        transfer.work.wait()
        self._store_flat(transfer.bucket, transfer.flat)

    def _settle_unsure(self) -> list[Bucket]:
        """Store or drop the unsure results. Returns the buckets that got further gradients after their all-reduce.

        Only reentrant checkpointing gives a parameter several gradients in one pass.
        """
        slots = list(self._owner.places)
        # A filler is all zeros, unless a penalty on the weights has added to it.
        unused = {slot for slot, part in self._unsure if not (slot in self._taken and part.any())} - self._used
        must_wait = bool(self._unsure or self._waiting) or self._owner.device.type == "cpu"
        flags = torch.ones(len(slots) + len(self._owner.buckets), dtype=torch.int32, device=self._owner.device)
        flags[len(slots) :] = 0
        if must_wait:
            own = [slot not in unused for slot in slots] + [bucket in self._waiting for bucket in self._owner.buckets]
            flags.copy_(torch.tensor(own, device="cpu"))
        for ranks in filter(None, (self._shards, self._replicas)):
            ranks.check("end a backward pass")
            dist.all_reduce(flags, dist.ReduceOp.MAX, ranks.group)
        if not must_wait:
            problem = "tpembed: only some replicas ran a layer twice under checkpointing; pass use_reentrant=False"
            torch._assert_async(~flags[len(slots) :].any(), problem)
            return []
        agreed = flags.tolist()
        self._used = set(itertools.compress(slots, agreed))
        for slot, part in self._unsure:
            if slot in self._used:
                self._set_gradient(slot, part)
        return list(itertools.compress(self._owner.buckets, agreed[len(slots) :]))

    def _store_flat(self, bucket: Bucket, flat: torch.Tensor) -> None:
        members = self._members[bucket]
        if len(dtypes := {slot.dtype for slot in members}) == 1:
            flat = flat.to(dtypes.pop())
        self._store(bucket, self._split(members, flat))

    def _store(self, bucket: Bucket, parts: Sequence[torch.Tensor | None]) -> None:
        for slot, part in zip(self._members[bucket], parts, strict=True):
            has_gradient = slot in self._used or (slot.parameter.grad is not None and slot not in self._owner.fillers)
            if self._stays_partial:
                if not has_gradient:
                    self._owner.fillers.add(slot)
                self._set_gradient(slot, part)
            elif part is not None and has_gradient:
                self._set_gradient(slot, part)
            elif part is not None and (self._shards or self._replicas):
                self._unsure.append((slot, part))

    def _set_gradient(self, slot: Slot, part: torch.Tensor | None) -> None:
        parameter = slot.parameter
        earlier, taken = parameter.grad, self._taken.pop(slot, None)
        if earlier is not None:
            shard = local(earlier) if part is None else local(earlier).add_(part)
        elif part is None:
            shard = torch.zeros_like(local(parameter))
        elif taken is None:
            shard = part if part.dtype == slot.dtype else part.to(slot.dtype)
        else:
            set_grad(parameter, earlier := taken)
            shard = local(taken).copy_(part)
        if earlier is None or isinstance(earlier, PartialGradient) != self._stays_partial:
            set_grad(parameter, PartialGradient.of(shard, parameter) if self._stays_partial else slot.wrap(shard))
        if self._calls_hooks:
            for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
                hook(parameter)

    def _announce(self, ranks: Lockstep, bucket: Bucket) -> None:
        members = set(self._members[bucket])
        ranks.check(f"average the gradients of {bucket.name}", [slot in members for slot in bucket.slots])

    def _dtype(self, members: list[Slot]) -> torch.dtype:
        if self._owner.dtype is not None and (self._shards or self._replicas):
            return self._owner.dtype
        return functools.reduce(torch.promote_types, {slot.dtype for slot in members})

    def _size(self, members: list[Slot]) -> int:
        return sum(self._owner.places[slot].room for slot in members)

    def _split(self, members: list[Slot], flat: torch.Tensor) -> list[torch.Tensor]:
        parts, offset = [], int(flat.storage_offset())
        for slot in members:
            shape, strides, room = self._owner.places[slot]
            parts.append(flat.as_strided(shape, strides, offset))
            offset += room
        return parts


def _takes_part(parameter: nn.Parameter, unaveraged: bool) -> bool:
    """One that was frozen halfway through an accumulation still has a gradient to average."""
    return parameter.requires_grad or (unaveraged and isinstance(parameter.grad, PartialGradient))
