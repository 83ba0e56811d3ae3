"""Between the names and shapes in a Hugging Face file and those of its model, by transformers' own conversions.

This uses `transformers.conversion_mapping`, `transformers.core_model_loading` and a model's `_weight_conversions`.
"""

import copy
import logging
import re
from typing import Any

import torch

from tpembed.checkpoint._export._format import Format
from tpembed.checkpoint._storage._stored import Stored
from tpembed.models._loading._unread import Unread

_logger = logging.getLogger("tpembed")


def under_the_models_keys(stored: dict[str, Stored], model: Any) -> dict[str, Stored]:
    """Rename, stack and split a file's tensors as transformers would. Those that the model lacks are only renamed.

    The model remembers the conversions that applied, so that an export can undo them.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    state, prefix = model.state_dict(), model.base_model_prefix
    conversions = get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    result: dict[str, Stored] = {}
    groups: dict[str, Any] = {}
    # The order is that of the experts in a stack.
    for name in sorted(stored, key=loading.dot_natural_key):
        key, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if key not in state and name in state:
            key, pattern = name, None
        if pattern is None or key not in state:
            _add(result, key if key in state or pattern is None else name, stored[name])
            continue
        if key not in groups:
            groups[key] = copy.deepcopy(converter_of[pattern])
        groups[key].add_tensor(key, name, pattern, Unread(stored[name]))
    for first, group in groups.items():
        try:
            converted = group.convert(first, model=model, config=model.config)
        except NotImplementedError as error:
            raise NotImplementedError(
                f"from_pretrained cannot convert {first} a slice at a time: {error}; load the model with transformers, "
                "and pass it to tpembed.parallelize"
            ) from error
        for key, value in converted.items():
            _add(result, key, (value[0] if isinstance(value, list) else value).stored)
    model._weight_conversions = [each for each in conversions if each.was_used()]
    return result


def _add(tensors: dict[str, Stored], key: str, tensor: Stored) -> None:
    if key in tensors:
        raise ValueError(f"the stored {tensors[key].name} and {tensor.name} are both the model's {key}")
    tensors[key] = tensor


def dtype_exceptions(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The keys that transformers keeps in another dtype, usually fp32, in a model of this one."""
    plan = [(re.compile(pattern.replace("*", ".*")), kept) for pattern, kept in model._get_dtype_plan(dtype).items()]
    return {key: kept for pattern, kept in plan for key in model.state_dict() if pattern.search(key)}


class SavedFormat(Format):
    """What `save_pretrained` would write, found from a model without weights that is built from the config.

    A sharded model will not do, since transformers looks up conversions by class, and FSDP has replaced the classes.
    """

    def __init__(self, config: dict[str, Any], model: Any) -> None:
        self._twin = _twin(config, model)
        if self._twin is not None:
            used = getattr(model, "_weight_conversions", None)
            # Undoing a quantizer's would quantize the weights again. `None` stands for the usual conversions.
            operations = (each for conversion in used or () for each in getattr(conversion, "operations", ()))
            self._twin._weight_conversions = None if any(hasattr(each, "hf_quantizer") for each in operations) else used

    def ties(self) -> dict[str, str] | None:
        return None if self._twin is None else dict(self._twin.all_tied_weights_keys)

    def dtype_exceptions(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        return {} if self._twin is None else dtype_exceptions(self._twin, dtype)

    def converted(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        if self._twin is None:
            return tensors
        from transformers.core_model_loading import revert_weight_conversion

        try:
            converted = revert_weight_conversion(self._twin, {key: Unread(each) for key, each in tensors.items()})
        except NotImplementedError as error:
            raise NotImplementedError(f"cannot export a {type(self._twin).__name__}: {error}") from error
        return {key: each.stored for key, each in converted.items()}  # type: ignore[attr-defined]


def _twin(config: dict[str, Any], model: Any) -> Any:
    """A model of the nearest class that is transformers' own. If there is none, the weights keep their names."""
    try:
        import transformers
    except ImportError:
        _logger.warning("tpembed: without transformers, the export has the model's own names for its weights")
        return None
    names = [*(config.get("architectures") or ()), *(each.__name__ for each in type(model).__mro__)]
    known = (getattr(transformers, name, None) for name in map(str, names) if not name.endswith("PreTrainedModel"))
    kind: Any = next(
        (each for each in known if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)), None
    )
    if kind is None or config.get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    config_class = transformers.CONFIG_MAPPING[config["model_type"]]
    settings = config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(config)))
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return kind._from_config(settings, attn_implementation="eager")
