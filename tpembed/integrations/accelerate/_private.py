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
    """Take the prepared optimizers away for a while. No hook can keep `save_state` and `load_state` off them."""
    optimizers, accelerator._optimizers = accelerator._optimizers, []
    try:
        yield optimizers
    finally:
        accelerator._optimizers = optimizers


def mark_prepared(optimizer: Any) -> None:
    """Accelerate then registers the optimizer again if need be, and does not wrap it again."""
    optimizer._is_accelerate_prepared = True


def remove_autocast(model: nn.Module) -> None:
    if forward := vars(model).pop("_original_forward", None):
        model.forward = forward
