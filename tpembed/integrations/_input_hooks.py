"""The hook with which transformers makes the embedding's output require a gradient.

This uses its private `_require_grads_hooks`, and the name of the hook that is listed there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def input_gradient_hooks_lifted(model: Any) -> Iterator[None]:
    """Gradient checkpointing hooks the embedding. Take that hook off, and put it on whichever is there afterwards."""
    hooked = bool(getattr(model, "_require_grads_hooks", None))
    if hooked:
        model.disable_input_require_grads()
        # PEFT asks for the hook again, and transformers then forgets the first one.
        hooks = model.get_input_embeddings()._forward_hooks
        for key in [key for key, hook in hooks.items() if getattr(hook, "__name__", "") == "make_inputs_require_grads"]:
            del hooks[key]
    try:
        yield
    finally:
        if hooked:
            model.enable_input_require_grads()
