"""Every private name of Accelerate that the integration uses.

They are `_models`, `_optimizers`, `_dataloaders`, `_schedulers`, `_is_accelerate_prepared` and `_original_forward`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from tpembed.models._scope import attributes


def prepared_models(accelerator: Any) -> list[nn.Module]:
    return list(accelerator._models)


def prepared_loaders(accelerator: Any) -> list[Any]:
    return list(accelerator._dataloaders)


def replace_scheduler(accelerator: Any, old: Any, new: Any) -> None:
    """Among those that `save_state` and `load_state` use."""
    accelerator._schedulers = [new if each is old else each for each in accelerator._schedulers]


@contextmanager
def optimizers_withheld(accelerator: Any) -> Iterator[list[Any]]:
    """Hide the prepared optimizers from Accelerate's `save_state` and `load_state`, which have no hook to skip them."""
    optimizers = accelerator._optimizers
    with attributes(accelerator, _optimizers=[]):
        yield optimizers


def mark_prepared(item: Any) -> None:
    """Mark an optimizer or a loader so that a later `prepare` registers it if need be, but does not wrap it twice."""
    item._is_accelerate_prepared = True


def is_prepared(item: Any) -> bool:
    return getattr(item, "_is_accelerate_prepared", False)


def remove_autocast(model: nn.Module) -> None:
    if forward := vars(model).pop("_original_forward", None):
        model.forward = forward
