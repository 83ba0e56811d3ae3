"""Building the model that transformers' `from_pretrained` would, without its weights."""

import copy
import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tpembed.checkpoint._export import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, MODEL_DTYPES
from tpembed.checkpoint._storage._stored import Stored
from tpembed.checkpoint._storage._views import View
from tpembed.models._loading._conversions import dtype_exceptions
from tpembed.models._loading._hub_files import HUB_ARGUMENTS, HubFiles, read_config
from tpembed.models._loading._quantized import dequantized, take_quantization

_LOAD_FIRST = "load the model with transformers, and pass it to tpembed.parallelize"
# Arguments of transformers that cannot work here, by what to do instead.
_REFUSED = {
    "the mesh decides where the weights go": (
        *("device_map", "max_memory", "offload_folder", "offload_buffers"),
        *("tp_plan", "tp_size", "device_mesh", "distributed_config"),
    ),
    "it gives only plain weights": ("quantization_config", "load_in_8bit", "load_in_4bit", "gguf_file"),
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
        model_class = arguments.pop("model_class", None)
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
        quantization = take_quantization(self._config, files.name)
        self._class, self._class_is_given = _model_class(model_class, self._config), model_class is not None
        if trust_remote_code and (
            {"AutoConfig", self._class.__name__} & set(getattr(self._config, "auto_map", None) or ())
            or files.find("custom_generate/generate.py")
        ):
            raise NotImplementedError(
                f"from_pretrained runs no code from {files.name}; leave out trust_remote_code, or {_LOAD_FIRST}"
            )
        self.tensors = files.tensors(variant, getattr(self._config, "transformers_weights", None))
        if quantization:
            self.tensors = dequantized(self.tensors, quantization)
        if (layers := getattr(self._config.get_text_config(), "num_hidden_layers", 0)) > len(self.tensors):
            raise ValueError(f"{files.name} does not match its config: {len(self.tensors)} tensors for {layers} layers")
        self._has_generation_settings = files.find_config(GENERATION_CONFIG) is not None or has_config
        self.name, self.tokenizer_folder = files.name, files.tokenizer_folder()
        self.dtype = self._chosen_dtype(dtype)

    def without_weights(self) -> Any:
        """Build the model with meta parameters. Buffers stay real, since no file holds the rotary frequencies."""

        def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

        options = {"dtype": self.dtype, **self._implementations}
        with register_module_parameter_registration_hook(to_meta), torch.device("cpu"):
            if issubclass(self._class, nn.Module):
                model = self._class._from_config(_config_for(self._class, self._config), **options)
            else:
                model = self._class.from_config(self._config, trust_remote_code=False, **options)
        model.name_or_path = model.config.name_or_path = self.name
        state = model.state_dict(keep_vars=True)
        for key, dtype in dtype_exceptions(model, self.dtype).items():
            if state[key].is_floating_point():
                state[key].data = state[key].data.to(dtype)
        if model.can_generate() and (self._generation_config is not None or self._has_generation_settings):
            local = {**dict.fromkeys(HUB_ARGUMENTS), "subfolder": "", "trust_remote_code": False}
            model.adjust_generation_fn(self._generation_config, True, None, str(self._files.folder), **local)
        return model

    def is_of_another_class(self, model: Any) -> bool:
        """Whether the files are rightly those of another class, with parts that the model lacks or the reverse."""
        is_text_part = type(model.config) is not type(self._config)
        return is_text_part or (self._class_is_given and type(model).__name__ not in (self._config.architectures or ()))

    def _chosen_dtype(self, wanted: torch.dtype | str | None) -> torch.dtype:
        if isinstance(wanted, torch.dtype):
            return wanted
        # Those that were quantized have no dtype of their own.
        plain = (tensor for _, tensor in sorted(self.tensors.items()) if not isinstance(tensor, View))
        stored = [tensor for tensor in plain if tensor.dtype in MODEL_DTYPES]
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


def _model_class(wanted: Any, config: Any) -> Any:
    import transformers
    from transformers.models.auto.auto_factory import _BaseAutoModelClass

    if wanted is None:
        has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        needs_images = not has_text_class and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        return transformers.AutoModelForImageTextToText if needs_images else transformers.AutoModelForCausalLM
    if not (isinstance(wanted, type) and issubclass(wanted, transformers.PreTrainedModel | _BaseAutoModelClass)):
        raise TypeError(f"model_class must be one of transformers' model classes or auto classes, not {wanted!r}")
    return wanted


def _config_for(kind: Any, config: Any) -> Any:
    """The config, or for a language model out of a vision-language one, its text part."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    for each in (config, config.get_text_config()):
        if kind.config_class is None or isinstance(each, kind.config_class):
            return each
    # Some classes take another config of their family, and some types have a config but use another's classes.
    usual = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind.config_class.__module__ == type(config).__module__ or getattr(usual, "__module__", None) == kind.__module__:
        return config
    raise ValueError(f"model_class is {kind.__name__}, which does not take a {type(config).__name__}")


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
