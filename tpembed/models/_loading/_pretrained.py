"""Building the model that transformers' `from_pretrained` would, without its weights."""

import copy
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tpembed.checkpoint._export import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, MODEL_DTYPES
from tpembed.checkpoint._storage._stored import Stored
from tpembed.models._loading._hub_files import HUB_ARGUMENTS, HubFiles, read_config

_LOAD_FIRST = "load the model with transformers, and pass it to tpembed.parallelize"
# Arguments of transformers that cannot work here, by what to do instead.
_REFUSED = {
    "the mesh decides where the weights go": (
        *("device_map", "max_memory", "offload_folder", "offload_buffers"),
        *("tp_plan", "tp_size", "device_mesh", "distributed_config"),
    ),
    "it reads only plain weights": ("quantization_config", "load_in_8bit", "load_in_4bit", "gguf_file"),
    "missing and surplus weights are errors, so there is nothing to report": ("output_loading_info",),
    _LOAD_FIRST: (
        *("state_dict", "key_mapping", "ignore_mismatched_sizes", "adapter_kwargs", "adapter_name"),
        *("use_kernels", "kernel_config", "fusion_config"),
    ),
}
_WITHOUT_EFFECT = ("low_cpu_mem_usage", "offload_state_dict", "weights_only", "disable_mmap")
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


class Pretrained:
    """A model's config and stored tensors, given transformers' arguments. Whatever is on the hub gets downloaded."""

    def __init__(self, name_or_path: str | os.PathLike[str], arguments: dict[str, Any], ignore_adapter: bool) -> None:
        arguments = _supported(arguments)
        hub = {name: value for name in HUB_ARGUMENTS if (value := arguments.pop(name, None)) is not None}
        dtype, old_spelling = arguments.pop("dtype", None), arguments.pop("torch_dtype", None)
        dtype = _checked_dtype(old_spelling if dtype is None else dtype)
        config, variant = arguments.pop("config", None), arguments.pop("variant", None)
        self._generation_config = arguments.pop("generation_config", None)
        self._implementations = {name: arguments.pop(name) for name in _IMPLEMENTATIONS if name in arguments}
        trust_remote_code = arguments.pop("trust_remote_code", None)

        self._files = files = HubFiles(name_or_path, hub)
        has_config = files.find_config(CONFIG) is not None
        _check_no_adapter(files, has_config, ignore_adapter)
        if config is None and not has_config:
            error = files.missing(CONFIG, f"has no {CONFIG}")
            # A folder that lacks the weights too is the wrong folder, which their error says better.
            files.tensors(variant, None)
            raise error
        self._config = _config(files, config, hub, arguments)
        if getattr(self._config, "quantization_config", None):
            raise NotImplementedError(f"{files.name} is quantized, and from_pretrained reads only plain weights")
        if trust_remote_code and (
            {"AutoConfig", "AutoModelForCausalLM"} & set(getattr(self._config, "auto_map", None) or ())
            or files.find("custom_generate/generate.py")
        ):
            raise NotImplementedError(
                f"from_pretrained runs no code from {files.name}; leave out trust_remote_code, or {_LOAD_FIRST}"
            )
        self.tensors = files.tensors(variant, getattr(self._config, "transformers_weights", None))
        if (layers := getattr(self._config, "num_hidden_layers", 0)) > len(self.tensors):
            raise ValueError(f"{files.name} does not match its config: {len(self.tensors)} tensors for {layers} layers")
        self._has_generation_settings = files.find_config(GENERATION_CONFIG) is not None or has_config
        self.name, self.tokenizer_folder = files.name, files.tokenizer_folder()
        self.dtype = self._chosen_dtype(dtype)

    def without_weights(self) -> Any:
        """Build the model with meta parameters. Buffers stay real, since no file holds the rotary frequencies."""
        import transformers

        def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

        self._config.name_or_path = self.name
        with register_module_parameter_registration_hook(to_meta), torch.device("cpu"):
            model = transformers.AutoModelForCausalLM.from_config(
                self._config, dtype=self.dtype, trust_remote_code=False, **self._implementations
            )
        # Some models keep a few modules in fp32.
        for pattern, dtype in model._get_dtype_plan(self.dtype).items():
            for key, tensor in model.state_dict(keep_vars=True).items():
                if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), key):
                    tensor.data = tensor.data.to(dtype)
        if model.can_generate() and (self._generation_config is not None or self._has_generation_settings):
            local = {**dict.fromkeys(HUB_ARGUMENTS), "subfolder": "", "trust_remote_code": False}
            model.adjust_generation_fn(self._generation_config, True, None, str(self._files.folder), **local)
        return model

    def _chosen_dtype(self, wanted: torch.dtype | str | None) -> torch.dtype:
        if isinstance(wanted, torch.dtype):
            return wanted
        stored = [tensor for _, tensor in sorted(self.tensors.items()) if tensor.dtype in MODEL_DTYPES]
        if wanted == "auto":
            named = _checked_dtype(self._config.dtype)
            return named if isinstance(named, torch.dtype) else _main_dtype(stored[:1])
        return _main_dtype(stored)


def _supported(arguments: dict[str, Any]) -> dict[str, Any]:
    """Refuse the arguments that cannot work, and return those that have an effect."""
    arguments = {name: value for name, value in arguments.items() if name not in _WITHOUT_EFFECT}
    for reason, names in _REFUSED.items():
        for name in names:
            if (value := arguments.pop(name, None)) is not None and value is not False:
                raise NotImplementedError(f"from_pretrained does not support {name}: {reason}")
    if arguments.pop("use_safetensors", None) is False:
        raise NotImplementedError(f"from_pretrained does not support use_safetensors=False: {_LOAD_FIRST}")
    return arguments


def _checked_dtype(dtype: Any) -> torch.dtype | str | None:
    named = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if named not in (None, "auto", *MODEL_DTYPES):
        raise ValueError(f"dtype must be 'auto', or a floating-point torch.dtype or its name, not {dtype!r}")
    return named


def _main_dtype(tensors: list[Stored]) -> torch.dtype:
    elements: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        elements[tensor.dtype] += torch.Size(tensor.shape).numel()
    return max(elements, key=elements.__getitem__, default=torch.float32)


def _check_no_adapter(files: HubFiles, has_config: bool, ignore_adapter: bool) -> None:
    """transformers applies an adapter that it finds among a model's files, if PEFT is installed."""
    from transformers.utils import is_peft_available

    if has_config and (ignore_adapter or not is_peft_available()):
        return
    if (adapter := files.find(ADAPTER_CONFIG)) is None:
        return
    then = f"tpembed.integrations.peft.from_pretrained(model, {files.name!r})"
    if has_config:
        raise NotImplementedError(
            f"{files.name} has an adapter beside its weights, which transformers would apply; "
            f"pass ignore_adapter=True for the weights alone, and to add the adapter then call {then}"
        )
    base = read_config(adapter).get("base_model_name_or_path") or "its base model"
    raise NotImplementedError(f"{files.name} is only an adapter; load {base}, and then call {then}")


def _config(files: HubFiles, config: Any, hub: dict[str, Any], overrides: dict[str, Any]) -> Any:
    import transformers

    if isinstance(config, transformers.PreTrainedConfig):
        if overrides:
            raise TypeError(
                f"from_pretrained got {', '.join(overrides)}, which it does not take beside a config object"
            )
        return copy.deepcopy(config)
    if config is None:
        location = files.folder
    elif not isinstance(config, str | os.PathLike):
        raise TypeError(f"config must be a transformers config, a name or a path, not a {type(config).__name__}")
    elif os.path.isfile(config):
        read_config(location := Path(config))
    else:
        other = HubFiles(config, hub)
        if other.find_config(CONFIG) is None:
            raise other.missing(CONFIG, f"has no {CONFIG}")
        location = other.folder
    config, unused = transformers.AutoConfig.from_pretrained(
        str(location), return_unused_kwargs=True, trust_remote_code=False, **overrides
    )
    if unknown := [name for name in overrides if name in unused]:
        raise TypeError(
            f"from_pretrained got {', '.join(unknown)}, which is neither an argument nor a field of "
            f"{type(config).__name__}"
        )
    return config
