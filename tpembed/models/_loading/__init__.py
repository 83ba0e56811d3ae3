"""Loading a Hugging Face model straight into its shards."""

import logging
import os
import re
import socket
from collections import defaultdict
from collections.abc import Callable
from inspect import Parameter, signature
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from tpembed.checkpoint._model import check_same_keys
from tpembed.checkpoint._source import remember
from tpembed.checkpoint._storage._files import row_blocks
from tpembed.checkpoint._storage._stored import Stored, empty_like
from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._checksum import describe_checksum
from tpembed.distributed.agreement._patient import PatientRanks
from tpembed.distributed.agreement._protocol import agree
from tpembed.distributed.agreement._settings import ranks_agree
from tpembed.models._initialization import from_one_seed, mark_loaded
from tpembed.models._loading._conversions import under_the_models_keys
from tpembed.models._loading._pretrained import Pretrained
from tpembed.models._parallelize import parallelize

# Keys to ignore: old files hold rotary frequencies, and GPT-2's hold its causal masks.
_FORMER_BUFFERS = (r"rotary_emb\.inv_freq$", r"\.attn\.bias$", r"\.attn\.masked_bias$")
_logger = logging.getLogger("tpembed")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    mesh: MeshLike = None,
    *,
    model_class: type | None = None,
    dtype: torch.dtype | str | None = None,
    revision: str | None = None,
    config: Any = None,
    ignore_adapter: bool = False,
    **options: Any,
) -> Any:
    """A parallelized transformers model, in eval mode. Call it on every rank; each reads only its own slices.

    Args:
        name_or_path: A folder with `config.json` and safetensors weights, or else a model's name on the hub.
        model_class: One of transformers' classes, such as `AutoModelForSequenceClassification`. By default the causal
            language model, or the vision-language one if the type has no other.
        dtype: A dtype or its name, or `"auto"` for the one in the config. By default, that of the stored weights.
        revision: A branch, tag or commit on the hub.
        config: A transformers config, or the name or path of one, to use instead of the stored one.
        ignore_adapter: Load the weights of a folder that also has an adapter, without the adapter.
        **options: Those of `parallelize`, and those of transformers' `from_pretrained`, such as `attn_implementation`,
            `token` or a field of the config.
    """
    layout, ranks = Layout.of(mesh), Ranks.peers_and_replicas(mesh)
    keywords = [name for name, each in signature(parallelize).parameters.items() if each.kind is Parameter.KEYWORD_ONLY]
    for_parallelize = {name: options.pop(name) for name in keywords if name in options}
    force_download = options.pop("force_download", False)
    options.update(model_class=model_class, dtype=dtype, revision=revision, config=config)

    def find(force_download: bool = False) -> Pretrained:
        return Pretrained(name_or_path, {**options, "force_download": force_download}, ignore_adapter)

    with PatientRanks("from_pretrained", ranks) as patient:
        _once_on_each_host(patient, force_download, [name_or_path, options.get("cache_dir")], lambda: find(True))
        # The ranks meet through the store, where a slow download or disk does not time out, before any collective.
        with ranks_agree("from_pretrained", patient):
            pretrained = find()
            model = pretrained.without_weights()
            stored, new_parts = _without_ignored(under_the_models_keys(pretrained.tensors, model), model), []
            if pretrained.is_of_another_class(model):
                stored, new_parts = _without_other_parts(stored, model), _new_parts(stored, model)
            # Compare contents, not paths: hosts may keep one model at different paths, or different models at one.
            samples = {f"the stored {key}": _sample(tensor) for key, tensor in stored.items()} if ranks.groups else {}
        with ranks_agree("from_pretrained", ranks) as settings:
            settings.update(samples, dtype=pretrained.dtype)
        for key in agree(patient, lambda: _false_ties(model, stored, layout), lambda keys: _union(*keys.values())):
            _untie(model, key)
        parallelize(model, mesh, **for_parallelize)
        with ranks_agree("reading the weights", patient):
            _fill(model, stored, new_parts, layout.device(None), pretrained.name)
            remember(model, pretrained.tokenizer_folder)
    for name in new_parts:
        from_one_seed(layout, model, model.get_submodule(name).apply, model._init_weights)
        if not dist.is_initialized() or dist.get_rank() == 0:
            _logger.warning("tpembed: %s has no weights for %s, which starts from random ones", pretrained.name, name)
    if mesh is None:
        # `parallelize` moves the buffers only to a mesh's device.
        model.to(layout.device(None))
    return model.eval()


def _once_on_each_host(ranks: PatientRanks, wanted: bool, what: list[Any], download: Callable[[], object]) -> None:
    """A forced download replaces files in the cache, so no other rank may read them meanwhile."""

    def one_for_each(places: dict[int, str | None]) -> list[int]:
        return list({place: rank for rank, place in places.items() if place}.values())

    if chosen := agree(ranks, lambda: f"{socket.gethostname()} {what}" if wanted else None, one_for_each):
        with ranks_agree("from_pretrained", ranks):
            if ranks.rank in chosen:
                download()


def _without_ignored(stored: dict[str, Stored], model: Any) -> dict[str, Stored]:
    state = model.state_dict()
    ignored = re.compile("|".join((*_FORMER_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ()))))
    return {key: tensor for key, tensor in stored.items() if key in state or not ignored.search(key)}


def _part(key: str, model: Any) -> str:
    """The outermost module that the key lies in, not counting the base model, such as a head or a vision tower."""
    return key.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]


def _without_other_parts(stored: dict[str, Stored], model: Any) -> dict[str, Stored]:
    own = {_part(key, model) for key in model.state_dict()}
    return {key: tensor for key, tensor in stored.items() if _part(key, model) in own}


def _new_parts(stored: dict[str, Stored], model: Any) -> list[str]:
    """The task's own heads, if the files have nothing of them. A head over the vocabulary is never new."""
    present, kept = (
        {key.partition(".")[0] for key in stored},
        {model.get_input_embeddings(), model.get_output_embeddings()},
    )
    return [
        name
        for name, child in model.named_children()
        if model.base_model not in (model, child) and name not in present
        if child.state_dict() and kept.isdisjoint(child.modules())
    ]


def _sample(tensor: Stored) -> str:
    """Describe a tensor by a checksum of its middle row, or all of a vector: enough to tell two checkpoints apart."""
    outer, row = tensor.shape[:-1], tensor.shape[-1:]
    offset, shape = [*(size // 2 for size in outer), *[0] * len(row)], [*(min(size, 1) for size in outer), *row]
    return f"{tensor.dtype} {list(tensor.shape)} with {describe_checksum(tensor.part(offset, shape))}"


def _ties(model: nn.Module) -> list[tuple[torch.Tensor, list[str]]]:
    """Each tensor of the model's state, with all its keys."""
    state, keys_of = model.state_dict(keep_vars=True), defaultdict(list)
    for key, tensor in state.items():
        keys_of[id(tensor)].append(key)
    return [(state[keys[0]], keys) for keys in keys_of.values()]


def _false_ties(model: nn.Module, stored: dict[str, Stored], layout: Layout) -> list[str]:
    """The keys that the config ties to another, though their stored values differ in this rank's rows."""
    false = []
    for tensor, keys in _ties(model):
        if len(present := [key for key in keys if key in stored]) > 1:
            for key in present:
                stored[key].check_fits(key, tensor)
            false += [key for key in present[1:] if _differ(stored[present[0]], stored[key], tensor.dtype, layout)]
    return false


def _differ(one: Stored, other: Stored, dtype: torch.dtype, layout: Layout) -> bool:
    (start, length), row = layout.span(one.shape[0]), one.shape[1:]
    for first, count in row_blocks((length, *row), dtype):
        block = [start + first] + [0] * len(row), (count, *row), dtype
        if not torch.equal(one.part(*block), other.part(*block)):
            return True
    return False


def _union(*lists: list[str]) -> list[str]:
    return sorted(set().union(*lists))


def _untie(model: Any, key: str) -> None:
    """Keep both stored tensors, as transformers does."""
    tied = model.get_parameter(key)
    _assign(model, key, nn.Parameter(torch.empty_like(tied), tied.requires_grad))
    model.all_tied_weights_keys.pop(key, None)
    if model.get_parameter(key) is model.get_output_embeddings().weight:
        # Or `tie_weights`, which resizing and PEFT call, would overwrite the head.
        model.config.tie_word_embeddings = False


def _assign(model: nn.Module, key: str, tensor: torch.Tensor) -> None:
    owner, _, name = key.rpartition(".")
    setattr(model.get_submodule(owner), name, tensor)


def _fill(model: Any, stored: dict[str, Stored], new_parts: list[str], device: torch.device, source: str) -> None:
    ties = _ties(model)
    # The file needs only one key of each set of tied keys.
    sources = [[key for key in keys if key in stored] or keys[:1] for _, keys in ties]
    wanted = [key for keys in sources for key in keys if key.partition(".")[0] not in new_parts]
    check_same_keys(wanted, stored, f"{source} does not match its config")
    for (tensor, keys), (first, *_) in zip(ties, sources, strict=True):
        if first in stored:
            stored[first].check_fits(first, tensor)
            filled = stored[first].fill(empty_like(tensor, tensor.dtype, device))
        else:
            filled = empty_like(tensor, tensor.dtype, device).zero_() if tensor.is_meta else tensor
        if isinstance(tensor, nn.Parameter):
            filled = nn.Parameter(filled, tensor.requires_grad)
        if first in stored:
            mark_loaded(filled)
        for key in keys:
            _assign(model, key, filled)
