"""Embeddings whose ids are arbitrary 64-bit keys."""

from typing import Any

from torch import Tensor

from tpembed.distributed.agreement._peers import check_peers_agree
from tpembed.nn._lookup._keyed_lookup import Batch, KeyedLookup
from tpembed.nn._lookup._keyed_table import INTEGER_DTYPES
from tpembed.ops.lookup.keyed._bags import find_bags


class KeyedEmbedding(KeyedLookup):
    """An embedding of up to `capacity` rows, looked up by int64 keys. The rows are split over the TP ranks.

    Args:
        padding_idx: A key that gives zeros, gets no gradient and is never inserted.
        missing: What an unknown key gives: an `"error"`, `"zeros"`, or with `"insert"` a free row in training and
            zeros in eval. `None` is an error in training and zeros in eval.
        sparse: Give `weight` a sparse gradient, for the optimizers in `tpembed.optim` or PyTorch's sparse ones. It is
            averaged over the mesh's replicas.
        evict: When the table is full, give new keys the rows of the least recently used ones.
        negative_keys: Take all 64 bits of a key, as int64 or uint64. Otherwise a negative key is an error.
        batch_per_rank: Split the rows and the keys over all the mesh's ranks, each of which passes its own batch.
        init_std: The standard deviation of a row's first values, also when it is reused.
        mesh: A `DeviceMesh` or `ProcessGroup`. The mesh's data-parallel replicas exchange the keys that they insert.
        dtype: The rows' dtype. int8 and int16 rows can be looked up, but not trained.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows, _ = self._look_up((input,), self._parse)
        return rows if self._output_dtype is None else rows.to(self._output_dtype)

    def _parse(self, input: Tensor) -> Batch:
        return Batch(self._checked_keys(input))


class KeyedEmbeddingBag(KeyedLookup):
    """Sums or averages bags of rows as `nn.EmbeddingBag` does, but looks them up as `KeyedEmbedding` does.

    Args:
        mode: `"sum"` or `"mean"`. A mean leaves out the padding key, and counts an unknown key as a row of zeros.
        include_last_offset: `offsets` ends with the number of keys.
        **options: Those of `KeyedEmbedding`.
    """

    def __init__(
        self, capacity: int, embedding_dim: int, *, mode: str = "sum", include_last_offset: bool = False, **options: Any
    ) -> None:
        if mode not in ("sum", "mean"):
            raise ValueError(f"mode must be 'sum' or 'mean', not {mode!r}")
        if options.get("dtype") in INTEGER_DTYPES:
            raise TypeError(f"{options['dtype']} rows cannot be pooled; look them up with KeyedEmbedding")
        super().__init__(capacity, embedding_dim, **options)
        self.mode, self.include_last_offset = mode, include_last_offset
        check_peers_agree("the keyed embedding", self._layout, mode=mode, include_last_offset=include_last_offset)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """A row for each bag. The bags are the rows of a matrix of keys, or begin at the `offsets` of a vector."""
        pooled, (keys, bags) = self._look_up((input, offsets, per_sample_weights), self._parse)
        if self.mode == "mean" and bags is not None:
            pooled = pooled / bags.sizes(keys, self.padding_idx).clamp(min=1)[:, None]
        dtype = self._output_dtype or self.weight.dtype
        return pooled if pooled.dtype == dtype else pooled.to(dtype)

    def _parse(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Batch:
        keys = self._checked_keys(input)
        if weights is not None and self.mode != "sum":
            raise NotImplementedError("per_sample_weights need mode='sum', as in nn.EmbeddingBag")
        return Batch(keys.reshape(-1), find_bags(keys, offsets, weights, self.include_last_offset, self._is_spread))

    def _options(self) -> dict[str, object]:
        return {"mode": self.mode, "include_last_offset": self.include_last_offset or None, **super()._options()}
