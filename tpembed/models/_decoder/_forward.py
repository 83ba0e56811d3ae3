"""A decoder's `forward` that builds no square mask, and leaves out padding that nobody reads."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.distributed.agreement._batches import Calls, check_same_batch
from tpembed.distributed.agreement._votes import on_all_ranks
from tpembed.models._decoder import _replay
from tpembed.models._decoder._attention import change_in_norms
from tpembed.models._decoder._batch import PaddedBatch, Unpadding
from tpembed.models._decoder._family import Family
from tpembed.models._decoder._layer import FusedLayer, change_in, is_compiled, within_wrappers
from tpembed.models._decoder._split._choice import Splitting, Verdict, obstacle, owns_embedding
from tpembed.models._decoder._stack import Stack
from tpembed.models._scope import attributes
from tpembed.nn._hooks import has_hooks
from tpembed.ops._dispatch import is_traced
from tpembed.ops.attention._causal import PackedSequences

Tensor = torch.Tensor

_TAKEN = {"input_ids", "attention_mask", "position_ids", "inputs_embeds", "use_cache", "return_dict"}
# These are for the loss, or for other attention functions than SDPA.
_TAKEN |= {"num_items_in_batch", "shift_labels", "ignore_index", "seq_idx"}
_TAKEN |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
# Tokenizers and collators add these, and the decoders ignore them.
_TAKEN |= {"token_type_ids", "length"}
_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


def decoder_forward(decoder_class: type[nn.Module]) -> Callable[..., Any]:
    positional = list(inspect.signature(decoder_class.forward).parameters)[1:]

    @functools.wraps(decoder_class.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = None if _is_recorded() else _fused(self, dict(**dict(zip(positional, args, strict=False)), **kwargs))
        if output is not None:
            return output
        _replay.release(self)
        return type(self).forward(self, *args, **kwargs)

    return forward


@contextmanager
def reading_only(decoder: nn.Module, kwargs: dict[str, Any], read: Tensor, layout: Layout) -> Iterator[None]:
    """A context for a call whose output is used only where `read` is true. Enter it on every TP rank."""
    batch = None if _is_recorded() else _agreed_batch(decoder, kwargs, read, layout)
    with nullcontext() if batch is None else attributes(decoder, _tpembed_batch=batch):
        yield


def _agreed_batch(decoder: Any, kwargs: dict[str, Any], read: Tensor, layout: Layout) -> PaddedBatch | None:
    """The batch, if it has a mask and the fused way takes it."""
    mask = kwargs.get("attention_mask")
    if type(mask) is not Tensor or mask.ndim != 2 or mask.numel() != read.numel() or not _host_can_read(mask):
        return None
    family = None if _is_watched(decoder) else _fusing_family(decoder, kwargs)
    if family is None and layout.size == 1:
        return None
    batch = PaddedBatch(mask, read)
    if batch.has_padding:
        fits = family is not None and not batch.reads_padding and _can_ignore_padding(decoder, family, batch)
        # Fewer tokens make shorter collectives, so every rank votes, and one rank's hook decides for all.
        return batch if all(on_all_ranks((fits,), layout)) else None
    return None if family is None else batch


def _can_ignore_padding(decoder: Any, family: Family, batch: PaddedBatch) -> bool:
    if _has_compiled_layers(decoder):
        # Another number of tokens would compile them again.
        return batch.pads_only_right()
    return family.plan.windows == "none" or not batch.has_gaps()


def _has_compiled_layers(decoder: Any) -> bool:
    return any(is_compiled(layer) for layer in decoder.layers)


def _is_recorded() -> bool:
    """A graph would keep what the host has read from this call's mask and positions."""
    return is_traced() or torch.jit.is_tracing()


def _host_can_read(tensor: Tensor) -> bool:
    return not (tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def family_of_layers(decoder: Any) -> Family | None:
    return getattr(within_wrappers(decoder.layers[0]), "_family", None) if len(decoder.layers) else None


def change_in_decoder(decoder: Any, family: Family) -> str | None:
    """What could tell that the layers get no square mask, or fewer tokens."""
    for index, layer in enumerate(decoder.layers):
        if change := change_in(f"layer {index}", layer, FusedLayer):
            return change
        attention = within_wrappers(getattr(within_wrappers(layer), family.plan.attention))
        if change := change_in_norms(attention):
            return f"in layer {index}, {change}"
    rotary = decoder.rotary_emb
    if type(rotary) is not family.rotary_class or has_hooks(rotary) or "forward" in vars(rotary) or _learns(rotary):
        return "rotary_emb has been changed"
    return family.change_in_norm("the last norm", decoder.norm) or family.decoder_code.patch()


def _learns(module: nn.Module) -> bool:
    return any(each.requires_grad for each in (*module.parameters(), *module.buffers()))


def own_attention(decoder: Any, family: Family) -> str | None:
    """Why attention must be the function that transformers chooses, with its mask."""
    if family.plan.has_own_decoder:
        return "the decoder gives images their positions"
    if (name := decoder.config._attn_implementation) != "sdpa":
        return f"attn_implementation is {name!r}"
    if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return "scaled_dot_product_attention has been patched"
    config, is_causal = decoder.config, getattr(decoder.config, "is_causal", True)
    for layer in decoder.layers:
        attention = within_wrappers(getattr(within_wrappers(layer), family.plan.attention))
        if attention.config is not config and (name := attention.config._attn_implementation) != "sdpa":
            return f"a layer's attn_implementation is {name!r}"
        if not (attention.is_causal and is_causal):
            return "attention is not causal"
        if family.plan.softcap is not None and getattr(attention, family.plan.softcap) is not None:
            return "attention's scores are capped"
    return None


def _fusing_family(decoder: Any, kwargs: dict[str, Any]) -> Family | None:
    """The decoder's family, unless something on this rank needs the decoder's own code for this call."""
    family = family_of_layers(decoder)
    if family is None or not _is_plain_call(decoder.config, kwargs):
        return None
    if (
        decoder.gradient_checkpointing
        and decoder.training
        and not torch.is_grad_enabled()
        and _wants_cache(decoder, kwargs)
    ):
        # Versions of transformers differ on whether there is a cache then.
        return None
    return None if change_in_decoder(decoder, family) or own_attention(decoder, family) else family


def _wants_cache(decoder: Any, kwargs: dict[str, Any]) -> bool:
    return decoder.config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]


def _fused(decoder: Any, kwargs: dict[str, Any]) -> Any:
    """The decoder's output, or `None` for a call that its own code must take."""
    batch, config = vars(decoder).get("_tpembed_batch"), decoder.config
    family = _fusing_family(decoder, kwargs) if batch is None else family_of_layers(decoder)
    # The vote leaves the device with nothing to do, so this slow check comes first.
    held = _replay.still_holds(decoder) if "_tpembed_splitting" in vars(decoder) else None
    # Before any return that only some ranks may take.
    verdict = _vote_on_splitting(decoder, family, kwargs)
    mask = kwargs.get("attention_mask")
    if family is None or (batch is None and mask is not None and not mask.all()):
        _among_replicas(decoder, 0)
        return None
    inputs = kwargs["inputs_embeds"] if kwargs.get("input_ids") is None else kwargs["input_ids"]
    positions, sequences, unpadding = kwargs.get("position_ids"), None, None
    if batch is not None and batch.has_padding and not (batch.runs_as_whole_rows() or _has_compiled_layers(decoder)):
        sequences, unpadding = batch.without_padding(inputs.device)
    use_cache = _wants_cache(decoder, kwargs) and not (decoder.gradient_checkpointing and decoder.training)
    if mask is None and positions is not None and not use_cache:
        # transformers, too, sees packed rows only with no mask and no cache.
        packed = PackedSequences.from_positions(positions.expand(inputs.shape[:2]))
        sequences = packed if len(packed.lengths) > len(inputs) else None
    cache = family.modeling.DynamicCache(config=config) if use_cache else None
    hidden = _run(decoder, family, kwargs, cache, sequences, unpadding, verdict, held)
    output = family.output_class(last_hidden_state=hidden, **{family.cache_name: cache})
    return output.to_tuple() if kwargs.get("return_dict", config.return_dict) is False else output


def _vote_on_splitting(decoder: Any, family: Family | None, kwargs: dict[str, Any]) -> Verdict:
    """Whether to use sequence parallelism. A call that is too small for it, on all ranks alike, has no vote."""
    splitting: Splitting | None = vars(decoder).get("_tpembed_splitting")
    inputs = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
    if splitting is None or type(inputs) is not Tensor or not _host_can_read(inputs):
        return Verdict(False)
    if kwargs.get("past_key_values") is not None or kwargs.get("cache") is not None:
        return Verdict(False)
    # For a decoder that is called directly, the embedding's check would come too late: a rank that votes alone hangs.
    if vars(decoder).setdefault("_tpembed_calls", Calls()).next_is_due():
        check_same_batch(kwargs.get("input_ids"), splitting.layout)
    if not _parts(decoder, splitting, inputs, None):
        return Verdict(False)
    splits = family is not None and obstacle(decoder, family, splitting.layout) is None
    owns_input = kwargs.get("input_ids") is not None and owns_embedding(decoder, splitting.layout)
    return splitting.vote(Verdict(splits, owns_input, not _is_watched(decoder)))


def _parts(decoder: Any, splitting: Splitting, inputs: Tensor, sequences: PackedSequences | None) -> int:
    if sequences is not None:
        return splitting.parts(decoder.config, sequences.tokens, False)
    is_replayed = inputs.ndim > 1 and _replay.is_likely(decoder, splitting.layout, inputs.shape[1])
    return splitting.parts(decoder.config, inputs.shape[:2].numel(), is_replayed)


def _among_replicas(decoder: Any, parts: int) -> int:
    """Call it once in each of the decoder's calls, whichever way that takes."""
    splitting: Splitting | None = vars(decoder).get("_tpembed_splitting")
    return parts if splitting is None else splitting.among_replicas(parts, decoder.training)


def _is_plain_call(config: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the arguments are well formed, and ask only for the last hidden states of a batch with no past."""
    if any(kwargs.get(name) or (kwargs.get(name) is None and getattr(config, name, False)) for name in _OUTPUTS):
        return False
    if any(value is not None and name not in _TAKEN and name not in _OUTPUTS for name, value in kwargs.items()):
        return False
    ids, embeds, mask, positions = map(kwargs.get, ("input_ids", "inputs_embeds", "attention_mask", "position_ids"))
    inputs = embeds if ids is None else ids
    if (ids is None) == (embeds is None) or type(inputs) is not Tensor or inputs.ndim != (3 if ids is None else 2):
        return False
    if not inputs.numel() or not _host_can_read(inputs):
        return False
    tokens = inputs.shape[:2]
    if mask is not None and (type(mask) is not Tensor or mask.shape != tokens):
        return False
    is_integer = type(positions) is Tensor and not positions.is_floating_point() and positions.device == inputs.device
    return positions is None or (is_integer and positions.shape in (tokens, (1, tokens[1])))


def _is_watched(decoder: nn.Module) -> bool:
    """Whether a hook or a patch sees the decoder's output."""
    code = getattr(vars(decoder).get("forward"), "__code__", None)
    is_own = code is not None and code in decoder_forward.__code__.co_consts
    return has_hooks(decoder) or not is_own or decoder._compiled_call_impl is not None


def _embed(
    decoder: Any, family: Family, kwargs: dict[str, Any], sequences: PackedSequences | None, verdict: Verdict
) -> tuple[Tensor, int]:
    """The embeddings, and in how many parts to split them. If the split owns them, they are this rank's term."""
    ids, splitting, parts = kwargs.get("input_ids"), vars(decoder).get("_tpembed_splitting"), 0
    if splitting is not None and verdict.splits:
        parts = _parts(decoder, splitting, kwargs["inputs_embeds"] if ids is None else ids, sequences)
    if ids is None:
        return kwargs["inputs_embeds"], _among_replicas(decoder, parts)
    if parts and verdict.owns_embedding:
        parts = _among_replicas(decoder, parts)
        return decoder.embed_tokens(ids, _partial=bool(parts)), parts
    hidden = decoder.embed_tokens(ids)
    if splitting is not None and parts:
        # A hook on the embedding may have changed the layers.
        changed = change_in_decoder(decoder, family) or obstacle(decoder, family, splitting.layout)
        parts *= splitting.vote(Verdict(not changed)).splits
    return hidden, _among_replicas(decoder, parts)


def _run(
    decoder: Any,
    family: Family,
    kwargs: dict[str, Any],
    cache: Any,
    sequences: PackedSequences | None,
    unpadding: Unpadding | None,
    verdict: Verdict,
    held: bool | None,
) -> Tensor:
    plan, config = family.plan, decoder.config
    hidden, parts = _embed(decoder, family, kwargs, sequences, verdict)
    if plan.embedding_multiplier is not None:
        hidden = hidden * getattr(decoder, plan.embedding_multiplier)
    if (positions := kwargs.get("position_ids")) is None:
        positions = torch.arange(hidden.shape[1], device=hidden.device).unsqueeze(0)
    layers = list(decoder.layers)[: config.num_hidden_layers]
    kinds = config.layer_types if plan.windows == "by_type" else [plan.windows] * len(layers)
    window = None if plan.windows == "none" else config.sliding_window

    # With the padding still there, since some kinds of RoPE depend on the last position.
    if plan.rope_by_type:
        angles = {kind: decoder.rotary_emb(hidden, positions, kind) for kind in dict.fromkeys(kinds)}
    else:
        angles = dict.fromkeys(kinds, decoder.rotary_emb(hidden, position_ids=positions))
    if unpadding is not None:
        hidden = unpadding.take(hidden)
        angles = {kind: tuple(map(unpadding.take, pair)) for kind, pair in angles.items()}
    windows = {kind: None if kind == "full_attention" else window for kind in angles}
    # The loss offers to leave its input's gradient unsummed, which only a split decoder can take.
    offer = vars(decoder).get("_tpembed_head_options") if parts and verdict.owns_output else None
    if offer is not None:
        offer["_partial_gradient"] = True
    placed = [(layer, kind, windows[kind]) for layer, kind in zip(layers, kinds, strict=False)]
    # A hook on the embedding may have changed the layers.
    held = held if verdict.owns_embedding else None
    stack = Stack(decoder, family, placed, sequences, unpadding, held, parts, verdict.owns_embedding, offer is not None)
    hidden = stack.run(hidden, angles, cache)
    return hidden if unpadding is None else unpadding.put_back(hidden)
