"""PEFT's layers around the sharded embedding and head: LoRA, `modules_to_save` and `trainable_token_indices`.

LoRA's factors and the trainable rows are whole on every TP rank. A copy for `modules_to_save` is sharded as its
original is. An adapted head takes all the arguments of the head itself, so the loss needs no full logits.

This uses the inside of PEFT's wrappers: `original_module`, `modules_to_save`, `token_adapter` and its
`forward_adapters`, `token_indices` and two dicts of rows, and LoRA's `_embedding_forward`.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed._dtypes import matmul_dtype
from tpembed.distributed._collectives import CopyToShards
from tpembed.distributed._layout import Layout
from tpembed.distributed._parameters import copy_parameter
from tpembed.distributed.tensor._parts import whole
from tpembed.integrations.peft._experts import nested
from tpembed.integrations.peft._lora import ShardedLora, check_plain_lora
from tpembed.integrations.peft._mixin import PeftMixin
from tpembed.models._adapters import AdaptedHead
from tpembed.models._scope import attributes
from tpembed.nn import VocabParallelEmbedding
from tpembed.nn._base import ShardedModule
from tpembed.nn._replicated import linear
from tpembed.ops.matmul._alignment import padded

Tensor = torch.Tensor


def slot_of(layer: Any) -> tuple[dict[str, Any], str]:
    """Where one of PEFT's layers holds the model's own: a module's children, and the key."""
    children = [layer, *nested(layer)][-1]._modules
    if "token_adapter" in children:
        return children["token_adapter"]._modules, "base_layer"
    return children, "original_module" if "modules_to_save" in children else "base_layer"


def wrapped_by(layer: nn.Module) -> Any:
    children, key = slot_of(layer)
    return children.get(key)


def check(layer: Any, path: str, configs: dict[str, Any]) -> None:
    if slot_of(layer)[1] == "base_layer" and "token_adapter" not in layer._modules:
        check_plain_lora(layer, path)
        if any(getattr(config, "target_modules_to_tie", None) for config in configs.values()):
            raise NotImplementedError(
                f"ensure_weight_tying makes LoRA's factors on {path} views of other parameters, which sharding would "
                "untie; leave it off, or train new tokens through trainable_token_indices or modules_to_save"
            )


def shard_copies(layer: Any, copied: dict[nn.Parameter, nn.Parameter]) -> None:
    """Shard the plain copies for `modules_to_save`. `copied` has the parameters done so far, so that ties stay."""
    original = wrapped_by(layer)
    copies, layout = layer._modules.get("modules_to_save", {}), original._layout
    for name, plain in list(copies.items()):
        if isinstance(plain, ShardedModule):
            continue
        for each in plain.parameters():
            if each not in copied and layout.mesh is not None and not isinstance(each, DTensor):
                copied[each] = copy_parameter(each, 0, layout, original.weight.device, None)
        values = {id(each): getattr(plain, key) for key, each in original.named_parameters()}
        memo = {key: copied.get(value, value) for key, value in values.items()}
        copies[name] = copy.deepcopy(original, memo).train(plain.training)


def make_rows_plain(layer: Any) -> None:
    """PEFT takes new trainable rows from the sharded table, which gives it DTensors."""
    if (tokens := layer._modules.get("token_adapter")) is None:
        return
    for name, rows in tokens.trainable_tokens_delta.items():
        if isinstance(rows, DTensor):
            tokens.trainable_tokens_delta[name] = nn.Parameter(whole(rows).detach().clone(), rows.requires_grad)
            tokens.trainable_tokens_original[name] = whole(tokens.trainable_tokens_original[name]).clone()


def fit(layer: Any, layout: Layout) -> None:
    base = wrapped_by(layer)
    is_embedding = isinstance(base, VocabParallelEmbedding)
    if is_embedding and base.scale is not None:
        # By this name PEFT finds the scale, to apply it to what an adapter adds.
        vars(base)["embed_scale"] = base.scale
    if "token_adapter" in layer._modules:
        (_EmbeddingRows if is_embedding else _HeadRows).put_on(layer.token_adapter, layout)
        kind: Any = PeftMixin if is_embedding else _HeadWithRows
    elif "modules_to_save" in layer._modules:
        kind = PeftMixin if is_embedding else _Head
    else:
        kind = LoraEmbedding if is_embedding else LoraHead
    kind.put_on(layer, layout)
    if not is_embedding:
        vars(layer)["in_features"] = base.in_features


class _Head(PeftMixin, AdaptedHead):
    pass


class LoraEmbedding(ShardedLora):
    lora_embedding_A: Any
    lora_embedding_B: Any

    def _embedding_forward(self, x: Tensor, adapter_name: str) -> Tensor:
        rows = F.embedding(x, self.lora_embedding_A[adapter_name].T, self.base_layer.padding_idx)
        return linear(rows, self.lora_embedding_B[adapter_name])


class LoraHead(ShardedLora, AdaptedHead):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """For a loss, the adapter is a few more hidden features: `[x | scale * A x]` times `[W | B]`."""
        names, head = self._applied(), self.base_layer
        if not names or not (args or kwargs) or "adapter_names" in kwargs:
            return super().forward(x, *args, **kwargs)
        shard, bias = head._shards()
        dtype, features, columns = matmul_dtype(x, shard, bias), [], []
        for name in names:
            first, second = self.lora_A[name], self.lora_B[name]
            features.append(first(self.lora_dropout[name](x.to(first.weight.dtype))) * self.scaling[name])
            columns.append(second.weight)
            if second.bias is not None:
                features.append(x.new_full((*x.shape[:-1], 1), self.scaling[name], dtype=first.weight.dtype))
                columns.append(second.bias[:, None])
        own = _with_summed_gradient(torch.cat(columns, 1), self._layout).narrow(0, *head._spans()[0])
        zeros = (0, padded(own.shape[1]) - own.shape[1])
        weight = torch.cat((shard.to(dtype), F.pad(own.to(dtype), zeros)), 1)
        x = torch.cat((x.to(dtype), F.pad(torch.cat(features, -1).to(dtype), zeros)), -1)
        with attributes(head, _stand_ins=(weight, bias)):
            return head(x, *args, **kwargs)


class _HeadWithRows(PeftMixin, AdaptedHead):
    token_adapter: Any

    def _forward_wrapped(self, *args: Any, **kwargs: Any) -> Any:
        # PEFT's own passes on only the input.
        return self.token_adapter(*args, **kwargs)


class _Rows(PeftMixin):
    """Trainable rows that take the places of some of a table's own."""

    base_layer: Any
    trainable_tokens_delta: Any
    token_indices: dict[str, list[int]]
    disable_adapters: bool
    merged: bool

    def forward_adapters(self, x: Tensor, active_adapters: list[str], *args: Any, **kwargs: Any) -> Any:
        names = [name for name in active_adapters if name in self.trainable_tokens_delta]
        if self.disable_adapters or self.merged or not names:
            return super().forward_adapters(x, active_adapters, *args, **kwargs)  # type: ignore[misc]
        self._check_overlapping_tokens(names)  # type: ignore[operator]
        tokens = [int(token) for name in names for token in self.token_indices[name]]
        if outside := [token for token in tokens if not 0 <= token < len(self.base_layer.weight)]:
            raise IndexError(f"trainable_token_indices has {outside[0]}, outside [0, {len(self.base_layer.weight)})")
        rows = torch.cat([self.trainable_tokens_delta[name] for name in names])
        return self._forward_with(tokens, rows, x, *args, **kwargs)

    def _forward_with(self, tokens: list[int], rows: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class _EmbeddingRows(_Rows):
    def _forward_with(self, tokens: list[int], rows: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Every rank looks the rows up for itself, so the table is neither copied nor given a gradient."""
        table = self.base_layer
        out = table(x, *args, **kwargs)
        places = x.new_full((table.num_embeddings,), -1)
        places[tokens] = torch.arange(len(tokens), dtype=x.dtype, device=x.device)
        places, padding = places[x], tokens.index(table.padding_idx) if table.padding_idx in tokens else None
        found = F.embedding(places.clamp(min=0), rows, padding).to(out.dtype)
        if (scale := self._get_embed_scale()) is not None:  # type: ignore[operator]
            found = found * scale.to(out.dtype)
        return torch.where(places.unsqueeze(-1) < 0, out, found)


class _HeadRows(_Rows):
    def _forward_with(self, tokens: list[int], rows: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        head = self.base_layer
        (shard, bias), ((start, length),) = head._shards(), head._spans()
        own = [(place, token - start) for place, token in enumerate(tokens) if start <= token < start + length]
        places, targets = torch.tensor(own, dtype=torch.int64, device=shard.device).view(-1, 2).T
        dtype = matmul_dtype(x, shard, bias)
        rows = _with_summed_gradient(rows, self._layout)[places].to(dtype)
        with attributes(head, _stand_ins=(shard.to(dtype, copy=True).index_copy_(0, targets, rows), bias)):
            return head(x, *args, **kwargs)


def _with_summed_gradient(replicated: Tensor, layout: Layout) -> Tensor:
    """For a tensor of which each rank uses only the rows of its own tokens."""
    return CopyToShards.apply(layout, replicated)[0] if layout.size > 1 else replicated
