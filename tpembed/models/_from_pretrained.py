"""Loading a Hugging Face model straight into its shards."""

import json
import os
from collections import Counter, defaultdict
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tpembed.checkpoint._export import WEIGHTS, WEIGHTS_INDEX
from tpembed.checkpoint._files import read_header
from tpembed.checkpoint._joined import split_stored
from tpembed.checkpoint._model import check_same_keys
from tpembed.checkpoint._stored import Stored, empty_like
from tpembed.distributed._layout import Layout, MeshLike, local
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._checksum import describe_checksum
from tpembed.distributed.agreement._protocol import agree
from tpembed.distributed.agreement._settings import ranks_agree
from tpembed.distributed.agreement._store import StoreGroup
from tpembed.models._parallelize import parallelize

# Keys to ignore: old files hold rotary frequencies, and GPT-2's hold its causal masks.
_FORMER_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    mesh: MeshLike = None,
    *,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    config: Any = None,
    **options: Any,
) -> Any:
    """A parallelized causal language model, in eval mode. Call it on every rank; each reads only its own slices.

    Args:
        name_or_path: A folder with `config.json` and safetensors weights, or else a model's name on the hub.
        dtype: By default, that of the stored weights.
        revision: A branch, tag or commit on the hub.
        config: A transformers config to use instead of the stored one.
        **options: For `parallelize`.
    """
    layout, ranks = Layout.of(mesh), Ranks.peers_and_replicas(mesh)
    peers = StoreGroup.of("from_pretrained", None if layout.mesh is None else layout.group)
    with ranks_agree("from_pretrained", ranks) as settings:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ValueError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
        folder = _local_folder(name_or_path, revision)
        stored = _stored_tensors(folder)
        settings["dtype"] = dtype = dtype or _main_dtype(stored)
        # Compare contents, not paths: hosts may keep one model at different paths, or different models at one.
        if ranks.groups:
            settings.update({f"the stored {key}": _sample(tensor) for key, tensor in stored.items()})
        signature(parallelize).bind(None, mesh, **options)
        model = _without_weights(folder, config, dtype)
    parallelize(model, mesh, **options)
    # TP peers wait through the store, where a slow disk does not time out. Other replicas learn how it went.
    with ranks_agree("reading the weights", Ranks.replicas(mesh)):
        agree(peers, lambda: _fill(model, stored, layout.device(None), str(name_or_path), peers))
    if mesh is None:
        # `parallelize` moves the buffers only to a mesh's device.
        model.to(layout.device(None))
    model.name_or_path = model.config.name_or_path = str(name_or_path)
    return model.eval()


def _local_folder(name_or_path: str | os.PathLike[str], revision: str | None) -> Path:
    import huggingface_hub

    if Path(name_or_path).is_dir():
        return Path(name_or_path)
    wanted = ["config.json", "generation_config.json", WEIGHTS_INDEX, "model*.safetensors"]
    try:
        return Path(
            huggingface_hub.snapshot_download(os.fspath(name_or_path), revision=revision, allow_patterns=wanted)
        )
    except huggingface_hub.errors.HFValidationError as error:
        raise FileNotFoundError(f"{name_or_path} is neither a folder nor the name of a model on the hub") from error


def _stored_tensors(folder: Path) -> dict[str, Stored]:
    index = folder / WEIGHTS_INDEX
    if (folder / WEIGHTS).is_file():
        return {key: Stored.in_one_piece(key, entry) for key, entry in read_header(folder / WEIGHTS)[0].items()}
    if not index.is_file():
        raise FileNotFoundError(f"{folder} has neither {WEIGHTS} nor {WEIGHTS_INDEX}; pickled weights are not read")
    try:
        file_of = dict(json.loads(index.read_bytes())["weight_map"])
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{index} is damaged: {error!r}") from error
    if outside := [file for file in file_of.values() if not isinstance(file, str) or Path(file).name != file]:
        raise ValueError(f"{index} names {outside[0]}, which is not a file of its folder")
    headers = {file: read_header(folder / file)[0] for file in sorted(set(file_of.values()))}
    if absent := [key for key, file in file_of.items() if key not in headers[file]]:
        raise ValueError(f"{folder / file_of[absent[0]]} lacks {absent[0]}")
    return {key: Stored.in_one_piece(key, headers[file][key]) for key, file in file_of.items()}


def _sample(tensor: Stored) -> str:
    """Describe a tensor by a checksum of its middle row, or all of a vector: enough to tell two checkpoints apart."""
    (entry,) = tensor.pieces.values()
    shape, offset = list(tensor.shape), [0] * len(tensor.shape)
    if len(shape) > 1:
        shape[0], offset[0] = min(shape[0], 1), shape[0] // 2
    values = torch.empty(shape, dtype=tensor.dtype, device="cpu")
    entry.copy_to(values, offset)
    return f"{tensor.dtype} {list(tensor.shape)} with {describe_checksum(values)}"


def _main_dtype(stored: dict[str, Stored]) -> torch.dtype:
    elements: Counter[torch.dtype] = Counter()
    for tensor in stored.values():
        if tensor.dtype.is_floating_point:
            elements[tensor.dtype] += torch.Size(tensor.shape).numel()
    return max(elements, key=elements.__getitem__, default=torch.float32)


def _without_weights(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    """Build the model with meta parameters. Buffers stay real, since no file holds the rotary frequencies."""
    import transformers

    if config is None:
        if not (folder / "config.json").is_file():
            raise FileNotFoundError(f"{folder / 'config.json'} is missing")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise NotImplementedError(f"the model in {folder} is quantized, and from_pretrained reads only plain weights")

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta), torch.device("cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _fill(model: Any, stored: dict[str, Stored], device: torch.device, source: str, peers: StoreGroup) -> None:
    state = model.state_dict(keep_vars=True)
    prefix = model.base_model_prefix + "."
    # A file saved from the base model has keys without this prefix, so add it.
    in_base_model = tuple(f"{name}." for name, _ in model.base_model.named_children() if model.base_model is not model)
    stored = {prefix + key if key.startswith(in_base_model) else key: tensor for key, tensor in stored.items()}
    stored = split_stored(stored, model)
    stored = {key: tensor for key, tensor in stored.items() if key in state or not key.endswith(_FORMER_BUFFERS)}
    ties = defaultdict(list)
    for key, tensor in state.items():
        ties[id(tensor)].append(key)
    # The file needs only one key of each set of tied keys.
    sources = {keys[0]: [key for key in keys if key in stored] or keys[:1] for keys in ties.values()}
    check_same_keys([key for keys in sources.values() for key in keys], stored, f"{source} does not match its config")

    for key, (first, *copies) in sources.items():
        tensor = state[key]
        for each in (first, *copies):
            stored[each].check_fits(each, tensor)
        filled = stored[first].fill(empty_like(tensor, tensor.dtype, device))
        for copy in copies:
            if not torch.equal(local(filled), local(stored[copy].fill(empty_like(tensor, tensor.dtype, device)))):
                raise ValueError(f"the config of {source} ties {first} and {copy}, but their stored values differ")
        if isinstance(tensor, nn.Parameter):
            filled = nn.Parameter(filled, tensor.requires_grad)
        for tied in ties[id(tensor)]:
            owner, _, name = tied.rpartition(".")
            setattr(model.get_submodule(owner), name, filled)
        peers.heartbeat()
