"""A model's transformers configs and its adapters', as settings for the ranks to compare."""

from collections.abc import Iterator
from typing import Any

from tpembed._optional import is_instance

# Where and by what a model was loaded, which may differ between hosts.
_IGNORED_ENDINGS = ("name_or_path", "_version", "_commit_hash", "_from_model_config", "revision")
# What `save_pretrained` sets on the rank that calls it. The weights' own dtypes and classes are compared.
_SET_BY_SAVING = ("config.architectures", "config.dtype")
_CLASSES = {
    "config": ("transformers.configuration_utils", "PreTrainedConfig"),
    "generation_config": ("transformers.generation.configuration_utils", "GenerationConfig"),
}


def config_settings(model: Any, adapter_configs: dict[str, Any]) -> dict[str, object]:
    settings: dict[str, object] = {}
    for name, kind in _CLASSES.items():
        # A config of the user's own class may hold what rightly differs, such as the rank.
        if is_instance(getattr(model, name, None), *kind):
            settings.update(_flattened(name, getattr(model, name).to_dict()))
    for name, config in adapter_configs.items():
        for key, value in _flattened(f"peft_config.{name}", config.to_dict()):
            # Its lists are made from sets, whose order differs between processes.
            settings[key] = sorted(value, key=str) if isinstance(value, list) else value
    settings["attn_implementation"] = getattr(getattr(model, "config", None), "_attn_implementation", None)
    return settings


def _flattened(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(f"{name}.{key}", item)
    elif not name.endswith(_IGNORED_ENDINGS) and name not in _SET_BY_SAVING:
        yield name, value
