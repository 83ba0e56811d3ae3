"""Making TP peers pick the same tokens, and stop at the same step.

Peers have the same logits and random state, so transformers' own processors and criteria need no messages. Only a
user's code, a clock or an assistant makes them talk at each step.

This uses transformers' private `_get_logits_processor` and `_get_stopping_criteria`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from transformers import LogitsProcessor, StoppingCriteriaList

from tpembed.distributed._collectives import broadcast
from tpembed.distributed._layout import Layout
from tpembed.distributed._random import share_random_state
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._protocol import agree
from tpembed.models._generation._settings import PeersDisagreeError, check_same, described, options_of

# The relative distance up to which peers' `inputs_embeds` count as one prompt, rounded differently.
_ROUNDING = 0.02


class Peers:
    """The TP peers in one call to `generate`."""

    def __init__(self, layout: Layout, assisted: bool, custom: bool) -> None:
        self._layout, self._ranks = layout, Ranks.tp_peers(layout)
        self._mode = {"the use of assistant_model": assisted, "the use of custom_generate": custom}

    def methods_for(self, model: Any) -> dict[str, Callable[..., Any]]:
        """What the model uses for the length of the call. They see its options once transformers has merged them."""
        if self._layout.size == 1:
            return {}
        return {
            "_get_logits_processor": partial(self._processors, model._get_logits_processor),
            "_get_stopping_criteria": partial(self._criteria, model._get_stopping_criteria),
        }

    def check_result(self, result: Any) -> None:
        """Catch what nothing else can prevent, such as a custom loop that samples with a generator of its own."""
        tokens = getattr(result, "sequences", result)
        own = described(tokens) if isinstance(tokens, torch.Tensor) else None
        if agree(self._ranks, lambda: own, lambda by_rank: len(set(by_rank.values()) - {None}) > 1):
            raise RuntimeError(
                "TP peers generated different tokens, so none of them is right; draw from PyTorch's default "
                "generator in custom_generate, and draw no random numbers in a streamer or in another thread"
            )

    def _processors(self, stock: Callable[..., Any], generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        prompt, inputs = kwargs.get("encoder_input_ids"), kwargs.get("model_kwargs") or {}
        tensors = {name: value for name, value in {**kwargs, **inputs}.items() if isinstance(value, torch.Tensor)}
        tensors.pop("encoder_input_ids", None)
        settings = {name: described(value) for name, value in {"the prompt": prompt, **tensors}.items()}
        self._compare({**self._mode, **settings, **options_of(generation_config)})
        if prompt is not None and prompt.is_floating_point():
            own = prompt.to(self._ranks.device, torch.float32)
            if self._on_any(bool(torch.dist(own, broadcast(own, self._layout)) > _ROUNDING * own.norm())):
                raise PeersDisagreeError("the ranks disagree on generate: inputs_embeds differs")

        processors = stock(generation_config, *args, **kwargs)
        # An assistant is given the processors of the model that it assists.
        processors[:] = [each for each in processors if not isinstance(each, _FirstPeersScores)]
        has_own_code = bool(args or kwargs.get("logits_processor") or kwargs.get("prefix_allowed_tokens_fn"))
        # An assistant need not be sharded, and then nothing makes its logits the same on all peers.
        if self._on_any(has_own_code or bool(generation_config.is_assistant)):
            processors.append(_FirstPeersScores(self._layout, generation_config.do_sample))
        return processors

    def _criteria(
        self, stock: Callable[..., Any], generation_config: Any, stopping_criteria: Any, *args: Any, **kwargs: Any
    ) -> Any:
        criteria = stock(generation_config, stopping_criteria, *args, **kwargs)
        if not self._on_any(bool(stopping_criteria) or generation_config.max_time is not None):
            return criteria
        # The loop reads these two from the list, without calling it.
        pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self._compare({"the criteria's max_length": criteria.max_length, "having a criterion for eos_token_id": pads})
        return _AnyPeerStops(criteria, self._layout, generation_config.do_sample)

    def _compare(self, settings: dict[str, object]) -> None:
        check_same("generate", settings, self._layout)

    def _on_any(self, condition: bool) -> bool:
        return agree(self._ranks, lambda: condition, lambda by_rank: any(by_rank.values()))


class _FirstPeersScores(LogitsProcessor):
    """The last processor: all peers go on with the first one's scores, and draw from them as it does."""

    def __init__(self, layout: Layout, samples: bool) -> None:
        self._layout, self._samples = layout, samples

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if self._samples:
            share_random_state(self._layout)
        return broadcast(scores.to(self._layout.device(None), torch.float32), self._layout).to(scores.device)


class _AnyPeerStops(StoppingCriteriaList):
    """Ends a sequence on all peers once any of them would."""

    def __init__(self, criteria: StoppingCriteriaList, layout: Layout, samples: bool) -> None:
        super().__init__(criteria)
        self._layout, self._samples = layout, samples

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        votes = super().__call__(input_ids, scores, **kwargs).to(self._layout.device(None), torch.int32)
        dist.all_reduce(votes, group=self._layout.group)
        if self._samples:
            # A criterion may have drawn on one peer.
            share_random_state(self._layout)
        return (votes > 0).to(input_ids.device)
