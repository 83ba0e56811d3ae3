"""What an export must know of transformers' files. `tpembed.models` registers the class that asks transformers."""

from typing import Any

import torch

from tpembed.checkpoint._storage._stored import Stored


class PlainFormat:
    """The weights go under the model's own keys.

    Args:
        config: The contents of `config.json`.
        model: The model, or `None` in an export from a checkpoint.
    """

    def __init__(self, config: dict[str, Any], model: Any) -> None:
        pass

    def ties(self) -> dict[str, str] | None:
        """Each key that loading ties to another, which is its value. `None` if that is not known."""
        return None

    def dtype_exceptions(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """The keys that have another dtype in a model of this one."""
        return {}

    def converted(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """The model's tensors, with the names and shapes that the files have."""
        return tensors


current: type[PlainFormat] = PlainFormat


def register(kind: type[PlainFormat]) -> None:
    global current
    current = kind
