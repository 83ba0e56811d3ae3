"""Every private name of Accelerate that the integration uses.

They are `_models`, `_optimizers`, `_dataloaders`, `_is_accelerate_prepared` and `_original_forward`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def prepared_models(accelerator: Any) -> list[nn.Module]:
    return list(accelerator._models)


def prepared_loaders(accelerator: Any) -> list[Any]:
    return list(accelerator._dataloaders)


@contextmanager
def optimizers_withheld(accelerator: Any) -> Iterator[list[Any]]:
    """Hide the prepared optimizers from Accelerate's `save_state` and `load_state`, which have no hook to skip them."""
    optimizers, accelerator._optimizers = accelerator._optimizers, []
    try:
        yield optimizers
    finally:
        accelerator._optimizers = optimizers


def mark_prepared(optimizer: Any) -> None:
    """Mark the optimizer so that a later `prepare` registers it again if need be, but does not wrap it twice."""
    optimizer._is_accelerate_prepared = True


def remove_autocast(model: nn.Module) -> None:
    if forward := vars(model).pop("_original_forward", None):
        model.forward = forward
