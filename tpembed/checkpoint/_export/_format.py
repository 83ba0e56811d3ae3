"""What an export must know of transformers' files. `import tpembed` registers the class that asks transformers."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from tpembed.checkpoint._storage._stored import Stored


class Format(Protocol):
    def ties(self) -> dict[str, str] | None:
        """Each key that loading ties to another, which is its value. `None` if that is not known."""

    def dtype_exceptions(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """The keys that have another dtype in a model of this one."""

    def converted(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """The model's tensors, with the names and shapes that the files have."""


# Takes the contents of `config.json`, and the model, which is `None` in an export from a checkpoint.
current: Callable[[dict[str, Any], Any], Format]


def register(kind: Callable[[dict[str, Any], Any], Format]) -> None:
    global current
    current = kind
