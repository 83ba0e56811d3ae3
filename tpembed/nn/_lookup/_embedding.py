"""The embedding, sharded by vocabulary."""

import math
import operator
from typing import Any

import torch
from torch import nn

from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed._parameters import copy_parameter, empty_parameter, initialize, zero_row
from tpembed.distributed.agreement._batches import checked_ids, restart_compiled_checks
from tpembed.distributed.agreement._peers import check_peers_agree
from tpembed.nn._base import Device, Layer, check_sizes, device_for_copy
from tpembed.nn._source import check_plain
from tpembed.ops._checks import FLOAT_DTYPES, check_numbers, checked_shard
from tpembed.ops.lookup._accumulating_embedding import AccumulatingEmbedding, can_accumulate
from tpembed.ops.lookup._embedding import Lookup, embedding


def _fixed(name: str, value: object) -> Any:
    def refuse(module: nn.Module, new: object) -> None:
        if new != value:
            raise NotImplementedError(f"a sharded embedding does not support {name}={new}")

    return property(lambda module: value, refuse)


class VocabParallelEmbedding(Layer, nn.Embedding):
    """`nn.Embedding` with its rows split over the TP ranks, which must all pass the same ids.

    Args:
        padding_idx: A row of the whole table, which starts as zeros and gets no gradient.
        scale: Multiplies the output.
        sequence_parallel: Return only this rank's part of the sequence, which is the last dimension of the ids.
        dedupe: Exchange each distinct id's row once. The same bits in fewer bytes, for one host synchronisation.
        fuse_grad_accumulation: Add to the touched rows of an existing `weight.grad`, with no table-sized temporary.
        mesh: A `DeviceMesh` or `ProcessGroup`. With none, this is an ordinary module on one device.
    """

    # nn.Embedding's other options, which code that inspects one may read.
    max_norm, norm_type = _fixed("max_norm", None), 2.0
    scale_grad_by_freq, sparse = _fixed("scale_grad_by_freq", False), _fixed("sparse", False)
    _checks_within_a_model = True
    # For a model that rounds its scale to the table's dtype: the scale that initialising the model restores.
    _initial_scale: float | None = None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        scale: float | None = None,
        sequence_parallel: bool = False,
        dedupe: bool = False,
        fuse_grad_accumulation: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        # Not nn.Embedding's constructor, which would allocate the whole table.
        nn.Module.__init__(self)
        self._hold_process_hooks()
        check_sizes(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        check_numbers(scale=scale)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is not a row of a table with {num_embeddings} rows")
        if scale is not None and not math.isfinite(scale):
            raise ValueError(f"scale must be finite, not {scale}")
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else operator.index(padding_idx) % num_embeddings
        self.scale = None if scale is None else float(scale)
        self.dedupe, self.fuse_grad_accumulation = dedupe, fuse_grad_accumulation
        self._layout = Layout.of(mesh, sequence_parallel)
        check_peers_agree(
            "the embedding",
            self._layout,
            num_embeddings=num_embeddings,
            embedding_dim=embedding_dim,
            padding_idx=padding_idx,
            scale=scale,
            dedupe=dedupe,
            dtype=dtype,
        )
        restart_compiled_checks(self._layout)
        shape = (num_embeddings, embedding_dim)
        self.weight = empty_parameter(shape, 0, self._layout, self._layout.device(device), dtype)
        self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: torch.Tensor, freeze: bool = True, **options: Any) -> "VocabParallelEmbedding":  # type: ignore[override]
        """As `nn.Embedding.from_pretrained`, but a copy. `options` are `padding_idx` and those of `from_module`."""
        plain = nn.Embedding.from_pretrained(embeddings, freeze, options.pop("padding_idx", None))
        return cls.from_module(plain, **options)

    @classmethod
    def from_module(
        cls,
        module: nn.Embedding,
        *,
        scale: float | None = None,
        sequence_parallel: bool = False,
        dedupe: bool = False,
        fuse_grad_accumulation: bool = False,
        mesh: MeshLike = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> "VocabParallelEmbedding":
        """A copy of `module`, with the weights that it has on the first TP rank. Call it on every rank."""
        check_embedding(module, "the embedding")
        copy = cls(
            *module.weight.shape,
            padding_idx=module.padding_idx,
            scale=scale,
            sequence_parallel=sequence_parallel,
            dedupe=dedupe,
            fuse_grad_accumulation=fuse_grad_accumulation,
            mesh=mesh,
            device="meta",
        )  # type: ignore[misc]
        device = device_for_copy(module.weight, copy._layout, device)
        copy.weight = copy_parameter(module.weight, 0, copy._layout, device, dtype)
        return copy.train(module.training)

    def reset_parameters(self) -> None:
        initialize(self.weight, lambda block, generator: block.normal_(generator=generator))
        if self.padding_idx is not None:
            zero_row(self.weight, self.padding_idx)

    def _set_rounded_scale(self, scale: float) -> None:
        """Multiply by `scale` as the table's dtype rounds it. Some models were trained so: in bf16, 59.87 is 59.75."""
        rounded = {dtype: torch.tensor(scale, dtype=dtype, device="cpu").item() for dtype in FLOAT_DTYPES}
        self.scale, self._rounded_scales = scale, (scale, rounded)

    def forward(self, input: torch.Tensor, *, _partial: bool = False) -> torch.Tensor:
        # `Module.__getattr__` is slow enough to matter in a decode call. A parametrized table is not in `_parameters`.
        # Under DeepSpeed, only a subscript gives the DTensor.
        tables: dict[str, Any] = self._parameters
        weight = tables["weight"] if "weight" in tables else self.weight  # noqa: SIM401
        shape, layout = (self.num_embeddings, self.embedding_dim), self._layout
        self._compare_inputs(input)
        if layout.size > 1 and torch.compiler.is_compiling():
            input = checked_ids(input, layout)
        scale = self.scale
        if self._initial_scale is not None and scale == self._rounded_scales[0]:
            scale = self._rounded_scales[1][weight.dtype]
        # A decoder that splits the sequence sums the ranks' rows itself.
        lookup = Lookup(
            layout.span(shape[0])[0], Layout() if _partial else layout, shape[0], self.padding_idx, scale, self.dedupe
        )
        if self.fuse_grad_accumulation and can_accumulate(weight):
            return self._watched(AccumulatingEmbedding.apply(input, weight, shape, lookup))
        return self._watched(embedding(input, checked_shard("the weight", weight, shape, 0, layout), lookup))

    def extra_repr(self) -> str:
        options = {"padding_idx": self.padding_idx, "scale": self.scale}
        described = "".join(f", {name}={value}" for name, value in options.items() if value is not None)
        described += "".join(f", {name}=True" for name in ("dedupe", "fuse_grad_accumulation") if getattr(self, name))
        return f"{self.num_embeddings}, {self.embedding_dim}{described}{self._layout.describe()}"


def check_embedding(module: nn.Embedding, name: str) -> None:
    check_plain(module, nn.Embedding, name)
    for option, default in (("max_norm", None), ("scale_grad_by_freq", False), ("sparse", False)):
        if getattr(module, option) != default:
            raise NotImplementedError(f"{name} has {option}={getattr(module, option)}, which is not supported")
