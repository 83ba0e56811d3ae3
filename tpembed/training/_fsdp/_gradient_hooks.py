"""The gradient hooks that a model's parameters have when FSDP replaces them."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from tpembed.training._summed_gradients import _is_sum_hook


def check_hooks_can_move(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if not all(map(_is_sum_hook, (parameter._backward_hooks or {}).values())):
            raise NotImplementedError(
                f"{name} has a hook from register_hook, which data_parallel would never call; use "
                "register_post_accumulate_grad_hook, or edit parameter.grad after the backward pass"
            )


@contextmanager
def moving_hooks(model: nn.Module) -> Iterator[None]:
    """A context after which the model's new parameters have the old ones' post-accumulate hooks."""
    before = {
        name: (weakref.ref(parameter), hooks)
        for name, parameter in model.named_parameters()
        if (hooks := parameter._post_accumulate_grad_hooks)
    }
    yield
    for name, (old, hooks) in before.items():
        # The same dict, since the hooks' handles refer to it.
        hooks.update({key: partial(_call_with_old, hook, old) for key, hook in hooks.items()})
        model.get_parameter(name)._post_accumulate_grad_hooks = hooks


def _call_with_old(hook: Callable[[Any], None], old: Callable[[], Any], new: nn.Parameter) -> None:
    """The old parameter stands for the new one, and a hook may look it up, as in a dict of optimizers."""
    hook(new if (parameter := old()) is None else parameter)
