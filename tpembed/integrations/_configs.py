"""A model's transformers and PEFT configs, as settings for the ranks to compare."""

from collections.abc import Iterator
from typing import Any

# Where and by what a model was loaded, which may differ between hosts.
_IGNORED_ENDINGS = ("name_or_path", "_version", "_commit_hash", "_from_model_config", "revision")
# What `save_pretrained` sets on the rank that calls it. The weights' own dtypes and classes are compared.
_SET_BY_SAVING = ("config.architectures", "config.dtype")


def config_settings(model: Any) -> dict[str, object]:
    configs = {name: getattr(model, name, None) for name in ("config", "generation_config")}
    configs |= {f"peft_config.{name}": config for name, config in getattr(model, "peft_config", {}).items()}
    settings: dict[str, object] = {}
    for name, config in configs.items():
        # A config of the user's own may hold what rightly differs, such as the rank.
        if any(kind.__module__.startswith(("transformers.", "peft.")) for kind in type(config).__mro__):
            settings.update(_flattened(name, config.to_dict()))  # type: ignore[union-attr]
    settings["attn_implementation"] = getattr(configs["config"], "_attn_implementation", None)
    return settings


def _flattened(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(f"{name}.{key}", item)
    elif isinstance(value, list) and name.startswith("peft_config."):
        # PEFT makes its lists from sets, whose order differs between processes.
        yield name, sorted(value, key=str)
    elif not name.endswith(_IGNORED_ENDINGS) and name not in _SET_BY_SAVING:
        yield name, value
