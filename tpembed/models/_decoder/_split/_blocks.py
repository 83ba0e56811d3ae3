"""Attention and the MLP on the parts of the tokens. Each is set up once for a layer's call, and then serves all parts.

A block takes a part whose all-gather is on its way, and leaves its reduce-scatter on its way. In the middle of each
part's work it calls `between`, where the other part goes from the one collective to the other.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.nn.utils.stateless import _reparametrize_module

from tpembed.distributed._random import Seeding
from tpembed.distributed._transfers import InFlight, SummedCopies, Transfer, receive, send
from tpembed.models._decoder._attention import heads_of, store
from tpembed.models._decoder._batch import Unpadding
from tpembed.models._decoder._split._parts import Cut, Sequences, with_padding, without_padding
from tpembed.models._scope import attributes
from tpembed.nn import SwiGLUExperts, SwiGLUMLP
from tpembed.nn._base import ShardedModule, watch_parameters
from tpembed.nn._projections import prepare_attention
from tpembed.nn._way import run_on_way
from tpembed.ops.attention._causal import causal_attention
from tpembed.ops.matmul._overlapped import both_matmuls, gathered_matmul, padded_once, scattered_matmul

Tensor = torch.Tensor


class Parts(Protocol):
    """The parts of the tokens, as a block sees them. They are numbered from 0."""

    def take(self, part: int) -> InFlight:
        """The part's normalized input."""

    def between(self, part: int) -> None:
        """Let the other part go on, in the middle of this one's work."""

    def scatter(self) -> Transfer: ...

    def give(self, part: int, output: InFlight, bias: Tensor | None) -> None:
        """`bias` is added to the ranks' sum."""


class Call(NamedTuple):
    """What is the same for all the layers in one call of the decoder."""

    cut: Cut
    cache: Any
    unpadding: Unpadding | None


def run_attention(
    attention: Any, parts: Parts, call: Call, kind: str, window: int | None, summed: SummedCopies
) -> None:
    family, modules, cut = attention._family, attention._modules, call.cut
    attention._set_way(gathered=False)
    gathered = parts.take(0)
    inputs, output = [modules[name] for name in family.projections], modules[family.output]
    bases, *steps, bias = prepare_attention(inputs, output, gathered.transfer.unread(), attention._fp8, summed)
    project_in, project_out = map(padded_once, steps)
    norm_weights = [summed(modules[name].weight) for name in family.head_norms]
    keys_and_values: list[tuple[Tensor, Tensor]] = []

    def attend(qkv: Tensor, sequences: Sequences) -> Tensor:
        rows = qkv.view(*sequences.shape, -1)
        query, key, value = run_on_way(True, heads_of, attention, rows, sequences.angles[kind], norm_weights)
        keys_and_values.append((key, value))
        dropout = attention.attention_dropout if attention.training else 0.0
        with Seeding(attention._layout, sharded=True).during(attention) if dropout else nullcontext():
            out = causal_attention(
                query, key, value, sequences.packed, window=window, scale=attention.scaling, dropout=dropout
            )
        out = out.reshape(qkv.shape[0], -1)
        # A spare rank has only repeated another one's head.
        return out if bases[-1]._spans() else out[:, :0]

    def leave(index: int, out: Tensor) -> None:
        parts.between(index)
        sent = scattered_matmul(project_out, out, parts.scatter())
        if index == len(cut.parts) - 1:
            watch_parameters(sent.token, bases)
        parts.give(index, sent, bias)

    projected = (
        gathered_matmul(project_in, parts.take(index) if index else gathered) for index in range(len(cut.parts))
    )
    if len(cut.sequences) == len(cut.parts):
        for index, qkv in enumerate(projected):
            part = cut.parts[index]
            leave(index, with_padding(attend(without_padding(qkv, part), cut.sequences[index]), part))
    else:
        for index, out in enumerate(cut.split(attend(cut.join(list(projected)), cut.sequences[0]))):
            leave(index, out)
    if call.cache is not None:
        _fill_cache(attention, call, keys_and_values)


def _fill_cache(attention: Any, call: Call, keys_and_values: Sequence[tuple[Tensor, Tensor]]) -> None:
    # Packed rows have no cache, so the parts are whole rows unless their padding has been left out.
    dim = 0 if call.unpadding is None else 1
    key, value = (torch.cat(each, dim) if len(each) > 1 else each[0] for each in zip(*keys_and_values, strict=True))
    if call.unpadding is not None:
        key, value = call.unpadding.put_back(key), call.unpadding.put_back(value)
    store(call.cache, key, value, attention.layer_idx)
    attention._after_caching(call.cache)


def run_mlp(mlp: SwiGLUMLP, parts: Parts, count: int, summed: SummedCopies) -> None:
    gathered = parts.take(0)
    bases, prepared, bias = mlp._prepare(gathered.transfer.unread(), summed)
    prepared = padded_once(prepared)
    for index in range(count):
        gathered = parts.take(index) if index else gathered
        sent = both_matmuls(prepared, gathered, partial(parts.between, index), parts.scatter())
        if index == count - 1:
            watch_parameters(sent.token, bases)
        parts.give(index, sent, bias)


def run_mixture(block: nn.Module, parts: Parts, count: int, summed: SummedCopies) -> None:
    """The model's own code routes all of a part's tokens, and adds up this rank's terms of its experts' outputs.

    That code is linear in those terms. So its result is a term too, as are the gradients of its input and its router.
    """
    stand_ins = {name: summed(each).to(each.dtype) for name, each in replicated_parameters(block)}
    for index in range(count):
        x = receive(parts.take(index))
        with ExitStack() as scope:
            scope.enter_context(_reparametrize_module(block, stand_ins))
            for child in block.children():
                if isinstance(child, SwiGLUExperts):
                    scope.enter_context(attributes(child, _between=partial(parts.between, index)))
                elif isinstance(child, SwiGLUMLP):
                    scope.enter_context(attributes(child, _is_partial=True))
            out = block(x.unsqueeze(0))
        parts.give(index, send(out.squeeze(0), parts.scatter()), None)


def replicated_parameters(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those below `root` that train, and of which every TP rank has all. It reads no sharded one, which is slow."""
    found: list[tuple[str, Any]] = [("", root)]
    for prefix, module in found:
        if module._modules:
            found += [(f"{prefix}{name}.", child) for name, child in module._modules.items() if child is not None]
        for name, parameter in module._parameters.items():
            if parameter is not None and _is_replicated(module, name) and parameter.requires_grad:
                yield prefix + name, parameter


def _is_replicated(module: Any, name: str) -> bool:
    if not isinstance(module, ShardedModule):
        return True
    # By the module, since DeepSpeed's shards are plain tensors.
    return name == "bias" and getattr(module, "_dim", 0) == 1
