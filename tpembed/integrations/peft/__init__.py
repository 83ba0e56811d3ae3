"""PEFT's LoRA on a model that is already parallelized, such as one from `tpembed.from_pretrained`.

PEFT's own functions work on such a model too. These refuse a method other than LoRA at once, and not at the first call.
"""

import os
from typing import TYPE_CHECKING, Any

from torch import nn

from tpembed.integrations.peft._injection import undone_on_error
from tpembed.integrations.peft._layers import check_method, is_adapted
from tpembed.models._state import ParallelState

# `import tpembed` imports this package, and must not import PEFT.
if TYPE_CHECKING:
    import peft

__all__ = ["from_pretrained", "get_peft_model"]


def get_peft_model(model: nn.Module, config: "peft.PeftConfig", adapter_name: str = "default", **options: Any) -> Any:
    """As `peft.get_peft_model`. Call it on every rank; all start from the first TP rank's adapter."""
    import peft

    _check(model, config)
    if options.get("mixed"):
        raise NotImplementedError("mixed is not supported on a parallelized model")
    return peft.get_peft_model(model, config, adapter_name, **options)  # type: ignore[arg-type]


def from_pretrained(
    model: nn.Module, path: str | os.PathLike[str], adapter_name: str = "default", *, is_trainable: bool = False
) -> Any:
    """As `peft.PeftModel.from_pretrained`, for a folder or a name on the hub. Call it on every rank."""
    import peft

    config = peft.PeftConfig.from_pretrained(os.fspath(path))
    config.inference_mode = not is_trainable
    with undone_on_error(model):
        adapted = get_peft_model(model, config, adapter_name)
        adapted.load_adapter(os.fspath(path), adapter_name, is_trainable=is_trainable, torch_device="cpu")
    return adapted


def _check(model: nn.Module, config: Any) -> None:
    if any(map(is_adapted, model.modules())):
        raise ValueError("the model already has an adapter; give it another with its add_adapter or load_adapter")
    if (state := ParallelState.of(model)) is None or state.plan is None:
        raise ValueError("the model is not parallelized; use PEFT's own function, and then tpembed.parallelize")
    check_method(config)
