"""Gemma's embedding, which multiplies its output."""

from typing import Any

import torch
from torch import nn

from tpembed.integrations._families import is_stock
from tpembed.nn import VocabParallelEmbedding
from tpembed.nn._base import check_unmodified
from tpembed.ops._checks import FLOAT_DTYPES


class ScaledEmbedding(VocabParallelEmbedding):
    """Gemma rounds its scale to the table's dtype, and was trained so: in bf16, 59.87 is 59.75."""

    # What `init_weights` restores, since the source's buffer holds no value yet after `to_empty`.
    _initial_scale: float

    @property
    def scale(self) -> float | None:
        return self._scales[self.weight.dtype]

    @scale.setter
    def scale(self, value: float | None) -> None:
        self._scales = {dtype: torch.tensor(value, dtype=dtype, device="cpu").item() for dtype in FLOAT_DTYPES}


def is_scaled(embedding: nn.Module) -> bool:
    return is_stock(embedding, "TextScaledWordEmbedding")


def scale_of(embedding: Any) -> float:
    return embedding.scalar_embed_scale if embedding.embed_scale.is_meta else embedding.embed_scale.item()


def without_scale(embedding: Any, name: str) -> nn.Embedding:
    """A plain embedding with the same table and settings."""
    check_unmodified(embedding, name)
    options = ("padding_idx", "max_norm", "scale_grad_by_freq", "sparse")
    plain = nn.Embedding(1, 1, device="meta")
    vars(plain).update({option: getattr(embedding, option) for option in options})
    if not isinstance(embedding.weight, nn.Parameter):
        raise NotImplementedError(f"{name} has parametrizations, which cannot be reproduced")
    plain.weight = embedding.weight
    return plain.train(embedding.training)
