"""A keyed table's calls: finding the keys' rows, inserting and evicting keys, and delivering sparse gradients."""

import gc
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpembed.distributed._key_exchange import Groups, Route, concatenate, refuse_ddp
from tpembed.distributed._layout import Layout
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._protocol import agree
from tpembed.nn._lookup._keyed_table import KeyedTable, checked_keys
from tpembed.nn._lookup._row_reuse import Use
from tpembed.ops._checks import check_same_device, check_shard, checked_shard
from tpembed.ops._dispatch import PLAIN_TYPES, needs_grad
from tpembed.ops.lookup._rows import gather
from tpembed.ops.lookup.keyed import _index
from tpembed.ops.lookup.keyed._bags import Bags
from tpembed.ops.lookup.keyed._read import Read, read_rows, read_sparsely
from tpembed.ops.lookup.keyed._removals import note_freed
from tpembed.ops.lookup.keyed._segments import Runs
from tpembed.ops.lookup.keyed._stores import KeyStore, SpreadKeys, WholeKeys


class Batch(NamedTuple):
    keys: Tensor
    bags: Bags | None = None


class KeyedLookup(KeyedTable):
    """What `KeyedEmbedding` and `KeyedEmbeddingBag` share."""

    def remove(self, keys: Tensor) -> int:
        """Remove the keys that any rank names, and return how many of them the table held. Call it on every rank.

        Their rows become free, and start afresh: with new values, and without their gradients and optimizer state.
        """
        sharing = Ranks(tuple(self._sharing_groups()), self.row_keys.device)
        batch = self._checked_on_all(sharing, lambda: Batch(self._checked_keys(keys)))
        (named,) = concatenate("the keys to remove", sharing.groups, batch.keys.reshape(-1).long())
        store = self._spread_keys() if self._is_spread else WholeKeys(self._index(), sharing.groups)
        rows = store.rows_of(named.unique())
        self._reuse.drop_gradients(self.weight, rows)
        if not self._is_spread:
            note_freed(self._slots, rows, self.capacity)
        self._free(store, rows)
        return len(rows)

    def _checked_keys(self, keys: Tensor) -> Tensor:
        keys = checked_keys(keys, self.negative_keys)
        check_same_device("keys", keys, "the table", self.row_keys)
        return keys

    def _look_up(self, inputs: tuple[Any, ...], parse: Callable[..., Batch]) -> tuple[Tensor, Batch]:
        """The rows of the batch that `parse` makes of the inputs, or its bags' sums in at least fp32."""
        if self._is_spread:
            return self._look_up_spread(partial(parse, *inputs))
        self._compare_inputs(*inputs)
        keys, bags = batch = parse(*inputs)
        weight = self.weight
        is_sparse = self.sparse and needs_grad(weight)
        shard = (
            self._own_rows(weight) if is_sparse else checked_shard("the weight", weight, self._shape, 0, self._layout)
        )
        check_same_device("keys", keys, "the weight", shard)
        if self._inserts:
            rows = self._insert(keys)
        else:
            rows = _index.find(keys, *self._index(), self.padding_idx, not self.negative_keys, self._refuses_unknown)
        read = Read(rows, self._layout.span(self.capacity)[0], self._layout, bags)
        if is_sparse:
            return self._read_sparsely(weight, shard, read), batch
        if torch.compiler.is_compiling():
            return read_rows(shard, read, self._index().slots), batch
        if (out := read_rows(shard, read)).grad_fn is not None:
            out.grad_fn.register_prehook(self._reuse.use(rows).finish)
        return out, batch

    @property
    def _shape(self) -> tuple[int, int]:
        return self.capacity, self.embedding_dim

    @property
    def _inserts(self) -> bool:
        return self.missing == "insert" and self.training

    @property
    def _refuses_unknown(self) -> bool:
        return self.missing == "error" or (self.missing is None and self.training)

    def _own_rows(self, weight: Tensor) -> Tensor:
        """This rank's shard, outside autograd."""
        if type(weight) in PLAIN_TYPES:
            shard = weight.detach()
        else:
            with torch.no_grad():
                shard = self._layout.unwrap(weight).detach()
        check_shard("the weight", weight, shard, self._shape, 0, self._layout)
        return shard

    def _sharing_groups(self) -> Groups:
        return (*Ranks.tp_peers(self._layout).groups, *self._replicas.groups())

    @torch.compiler.disable(reason="the keyed table has missing='insert', and inserting keys cannot be compiled")
    def _insert(self, keys: Tensor) -> Tensor:
        """Insert the unknown keys of all the replicas, and return the rows of this one's `keys`."""
        if self._replicas.mesh is None and getattr(self, "_is_fsdp_managed_module", False):
            raise NotImplementedError("under fully_shard, missing='insert' needs mesh=; or use tpembed.data_parallel")
        index, replicas = self._index(), self._replicas.groups()
        rows = _index.find(keys, *index, self.padding_idx, False, False)
        # Negative keys are exchanged with the new ones, so that every replica raises.
        (unknown,) = concatenate("new keys", replicas, _index.unknown_keys(keys, rows, self.padding_idx))
        if len(unknown):
            if not self.negative_keys:
                _index.check_not_negative(unknown)
            self._admit(WholeKeys(index, self._sharing_groups()), _index.first_appearances(unknown), rows)
            rows = _index.find(keys, *index, self.padding_idx, False, False)
        if self.evict:
            used = rows[rows >= 0]
            (used,) = concatenate("the rows in use", replicas, used.unique() if replicas else used)
            index.occupancy().recency(self.last_used).touch(used)
        self._reuse.keep_if_recomputed(rows)
        return rows

    def _admit(self, store: KeyStore, keys: Tensor, own_rows: Tensor) -> Tensor:
        """Insert all the new keys or none, evicting others if need be, but none in this call's `own_rows`."""
        self._reuse.check_not_recomputing_removed()
        if (shortage := store.count + len(keys) - self.capacity) > 0:
            full = f"the table is full: its capacity is {self.capacity}, it holds {store.count} keys, and {len(keys)}"
            if not self.evict:
                raise RuntimeError(f"{full} more are new; none was inserted. See evict=True and remove(keys)")
            find = partial(store.oldest, self._own("last_used"), shortage)
            if len(oldest := find(self._reuse.awaited(self.weight, own_rows))) < shortage:
                # A dropped output may live on in a cycle of references.
                gc.collect()
                oldest = find(self._reuse.awaited(self.weight, own_rows))
            if len(oldest) < shortage:
                raise RuntimeError(
                    f"{full} more are new; none was inserted. Only {len(oldest)} rows can be evicted, since the others "
                    "are in this batch, await a backward pass, or have a gradient that zero_grad has not cleared"
                )
            self._free(store, oldest)
        return store.insert(keys)

    def _free(self, store: KeyStore, rows: Tensor) -> None:
        if len(rows):
            self._reuse.restart(self.weight, rows, store.release(rows), self.init_std)

    @torch.compiler.disable(reason="the keyed table has sparse=True, and torch.compile has no sparse gradients")
    def _read_sparsely(self, weight: Tensor, shard: Tensor, read: Read) -> Tensor:
        refuse_ddp(weight)
        replicas = () if (mesh := self._replicas.mesh) is None else Ranks.replicas(mesh).groups
        deliver = partial(self._average, self._reuse.use(read.rows), replicas)
        return read_sparsely(weight, shard, read, deliver)

    def _average(self, use: Use, replicas: Groups, rows: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        if replicas:
            rows, sums = concatenate(f"the gradient of a table of shape {self._shape}", replicas, rows, sums)
            rows, sums = self._mean(rows, sums, math.prod(group.size() for group in replicas))
        use.finish()
        return use.without_freed(rows, sums)

    def _mean(self, rows: Tensor, sums: Tensor, ranks: int) -> tuple[Tensor, Tensor]:
        rows, sums = Runs(rows, *self._layout.span(self.capacity)).sum(sums)
        return rows, sums.div_(ranks)

    @torch.compiler.disable(reason="the keyed table has batch_per_rank=True, and its exchanges are sized by the data")
    def _look_up_spread(self, parse: Callable[[], Batch]) -> tuple[Tensor, Batch]:
        batch = self._checked_on_all(Ranks.tp_peers(self._layout), parse)
        store, shard = self._spread_keys(), self._own_rows(self.weight)
        distinct, places = batch.keys.long().unique(return_inverse=True)
        rows, order = self._find_spread(store, distinct).sort()
        # Sorted rows are sorted by their owners. Those of padding and unknown keys come first, and are not fetched.
        rows = rows[(absent := int((rows < 0).sum())) :]
        places = order.argsort()[places] - absent
        route = store.to_owners(rows)
        asked = route.there(rows)
        if self.evict and self.training:
            store.touch(self._own("last_used"), asked)
        if self._inserts:
            self._reuse.keep_if_recomputed(rows)
        fetched = route.back(gather(asked, shard, self._layout.span(self.capacity)[0], None, None))
        read = Read(places, 0, Layout(), batch.bags)
        if not needs_grad(self.weight):
            return read_rows(fetched, read), batch
        deliver = partial(self._return_to_owners, self._reuse.use(rows), route, asked)
        return read_sparsely(self.weight, fetched, read, deliver), batch

    def _find_spread(self, store: SpreadKeys, distinct: Tensor) -> Tensor:
        rows = store.find(distinct)
        is_unknown = rows < 0
        if self.padding_idx is not None:
            is_unknown &= distinct != self.padding_idx
            rows.masked_fill_(distinct == self.padding_idx, -1)
        if self._inserts or self._refuses_unknown:
            (unknown,) = concatenate("new keys", (self._layout.group,), own := distinct[is_unknown])
            if self._refuses_unknown:
                _index.check_none_unknown(unknown)
            if len(unknown := unknown.unique()):
                rows[is_unknown] = self._admit(store, unknown, rows)[torch.searchsorted(unknown, own)]
        return rows

    def _return_to_owners(
        self, use: Use, route: Route, asked: Tensor, _: Tensor, sums: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each fetched row was read, so `sums` has one for each, in their order."""
        use.finish()
        return use.without_freed(*self._mean(asked, route.there(sums), self._layout.size))

    def _checked_on_all(self, ranks: Ranks, parse: Callable[[], Batch]) -> Batch:
        """This rank's own batch. If any rank's is bad, all of them raise before anything has changed."""
        batches = []

        def check() -> dict[str, bool]:
            batches.append(parse())
            if not self.negative_keys:
                _index.check_not_negative(batches[0].keys)
            if not self._is_spread:
                return {}
            return {"training": self.training, "gradients": needs_grad(self.weight), "outdated": self._is_outdated()}

        if agree(ranks, check, _any_outdated):
            self._spread_keys(rebuild=True)
        return batches[0]


def _any_outdated(reports: dict[int, dict[str, bool]]) -> bool:
    for name in ("training", "gradients"):
        if len({report.get(name) for report in reports.values()}) > 1:
            raise ValueError(
                f"with batch_per_rank=True all ranks must call the table alike, but only some have {name} on"
            )
    return any(report.get("outdated") for report in reports.values())
