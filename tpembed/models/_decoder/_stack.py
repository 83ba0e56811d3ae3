"""One call of a fused decoder's layers and its last norm: whole, split over the ranks, or replayed."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from tpembed.distributed._layout import Layout
from tpembed.models._decoder import _replay
from tpembed.models._decoder._batch import CausalMask, Unpadding
from tpembed.models._decoder._family import Family
from tpembed.models._decoder._split._blocks import Call
from tpembed.models._decoder._split._parts import Sequences, cut
from tpembed.models._decoder._split._pipeline import SplitDecoder
from tpembed.ops.attention._causal import PackedSequences

Tensor = torch.Tensor
# RoPE's cosines and sines for each kind of layer.
Angles = dict[str, Any]


class Stack(NamedTuple):
    decoder: Any
    family: Family
    # Each with its kind and its window.
    layers: Sequence[tuple[Any, str, int | None]]
    sequences: PackedSequences | None
    unpadding: Unpadding | None
    # What `_replay.still_holds` said before the embedding, if none of the user's code has run since.
    held: bool | None
    # 0 without sequence parallelism. The last two fields are the arguments of `SplitDecoder.run`.
    parts: int
    is_partial: bool
    has_partial_gradient: bool

    # Compiling may have given up on the decoder, and would then try the functions below it one by one.
    @torch.compiler.disable(recursive=False)
    def run(self, hidden: Tensor, angles: Angles, cache: Any) -> Tensor:
        is_step = self.sequences is None and torch.is_grad_enabled()
        if not (is_step and _replay.is_possible(self.decoder, self._layout())):
            _replay.release(self.decoder)
            return self._run(hidden, angles, cache)
        places = [each[1:] for each in self.layers]
        layers = _replay.Layers(
            self.decoder,
            partial(self._with_keys_and_values, list(angles), cache is not None),
            (hidden, *chain(*angles.values())),
            (places, cache is not None, self.parts, self.is_partial, self.has_partial_gradient),
            self._layout(),
        )
        replayer = _replay.replayer_of(self.decoder)
        if (results := replayer.replay(layers, self.held)) is None:
            return replayer.run_ordinarily(partial(self._run, hidden, angles, cache), layers)
        for (layer, *_), key, value in zip(self.layers, results[1::2], results[2::2], strict=False):
            attention = getattr(layer, self.family.plan.attention)
            cache.update(key, value, attention.layer_idx)
            if self.parts:
                attention._after_caching(cache)
        return results[0]

    def _layout(self) -> Layout:
        return vars(self.decoder)["_tpembed_splitting"].layout if self.parts else Layout()

    def _run(self, hidden: Tensor, angles: Angles, cache: Any) -> Tensor:
        decoder, family = self.decoder, self.family
        if self.parts:
            splitting, whole = vars(decoder)["_tpembed_splitting"], Sequences(hidden.shape[:2], self.sequences, angles)
            call = Call(cut(whole, self.parts, splitting.layout.size), cache, self.unpadding)
            split = SplitDecoder(family, splitting, call, self.layers, decoder.norm)
            return split.run(hidden.flatten(0, 1), self.is_partial, self.has_partial_gradient).view(hidden.shape)
        cached = {} if cache is None else {family.cache_name: cache}
        masks = {
            kind: CausalMask(self.sequences, self.unpadding, window, cache is not None)
            for _, kind, window in self.layers
        }
        for layer, kind, _ in self.layers:
            hidden = layer(hidden, attention_mask=masks[kind], position_embeddings=angles[kind], **cached)
        return family.normalize(decoder.norm, hidden)

    def _with_keys_and_values(self, kinds: list[str], is_cached: bool, hidden: Tensor, *flat: Tensor) -> list[Tensor]:
        """As a function of tensors alone. The hidden states are followed by what each layer gives its cache."""
        cache = self.family.modeling.DynamicCache() if is_cached else None
        stored: list[Tensor] = []

        def update(key: Tensor, value: Tensor, _: int) -> Sequence[Tensor]:
            # Laid out as a real cache's, whose own code may copy from the host.
            stored.extend((key.contiguous(), value.contiguous()))
            return stored[-2:]

        if cache is not None:
            cache.update = update
        angles = dict(zip(kinds, zip(flat[::2], flat[1::2], strict=True), strict=True))
        return [self._run(hidden, angles, cache), *stored]
