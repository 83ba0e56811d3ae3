"""Keeping ranks together in `generate` and in continuous batching.

Each module names the private parts of transformers that it uses.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from tpembed._optional import is_instance
from tpembed.checkpoint._rank_state import take_first_peers_random_state
from tpembed.distributed._layout import Layout
from tpembed.distributed.agreement._arrival import await_peers
from tpembed.models._generation import _batching
from tpembed.models._generation._caches import own_cache_shape
from tpembed.models._generation._replicas import replicas_in_step
from tpembed.models._patches import surround
from tpembed.models._scope import attributes

_ASSISTANT_POSITION = 6


def adapt(model: nn.Module, layout: Layout) -> None:
    """Changes only the methods that the model has."""
    surround(model, "generate", partial(_generate, layout))
    surround(model, "generate_batch", partial(_batching.generate_batch, layout))
    surround(model, "init_continuous_batching", partial(_batching.start, layout))


def _generate(layout: Layout, model: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if "_tpembed_generating" in vars(model):
        # Assistants and token healing call `generate` from within another call, which has prepared this model.
        return generate(*args, **kwargs)
    await_peers(layout, "generate")
    # Ranks that drew different tokens would add up parts of different sequences. A user's code may draw anywhere.
    take_first_peers_random_state(layout)
    if not _uses_transformers_loop(model):
        return generate(*args, **kwargs)
    from tpembed.models._generation._peers import Peers

    assistant = args[_ASSISTANT_POSITION] if len(args) > _ASSISTANT_POSITION else kwargs.get("assistant_model")
    models = [model, assistant] if _uses_transformers_loop(assistant) and assistant is not model else [model]
    peers = Peers(layout, assisted=assistant is not None, custom=kwargs.get("custom_generate") is not None)
    with ExitStack() as scope:
        for each in models:
            methods = {"_get_static_cache_init_shape": partial(own_cache_shape, each), **peers.methods_for(each)}
            scope.enter_context(attributes(each, _tpembed_generating=True, **methods))
        scope.enter_context(replicas_in_step(models, layout))
        result = generate(*args, **kwargs)
    peers.check_result(result)
    return result


def _uses_transformers_loop(model: object) -> bool:
    return is_instance(model, "transformers.generation.utils", "GenerationMixin")
