"""The engine's own ways to save, which know nothing of the shards. They are replaced on the instance."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from tpembed import checkpoint
from tpembed.checkpoint._model import team_for

_LATEST = "latest"


def adapt(engine: Any, model: nn.Module) -> None:
    engine.save_checkpoint = MethodType(_save_checkpoint, engine)
    engine.load_checkpoint = MethodType(_load_checkpoint, engine)
    engine.save_16bit_model = _refuse_16bit_model
    for module in model.modules():
        # Its guard against writing one rank's shards looks for DTensors among the parameters.
        if save := vars(module).get("save_pretrained"):
            vars(module)["save_pretrained"] = partial(_save_only_whole_tensors, save)


def _save_checkpoint(
    engine: Any, save_dir: str | os.PathLike[str], tag: Any = None, client_state: Any = None, save_latest: bool = True
) -> bool:
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    checkpoint.save(Path(save_dir, tag), engine, engine.optimizer, extra=client_state or {})

    def point_to_it(results: object) -> None:
        draft = Path(save_dir, f"{_LATEST}.draft")
        draft.write_text(tag, encoding="utf-8")
        draft.replace(Path(save_dir, _LATEST))

    if save_latest:
        team_for("save_checkpoint", engine).agree(lambda: None, point_to_it)
    return True


def _load_checkpoint(
    engine: Any, load_dir: str | os.PathLike[str], tag: Any = None, *, load_module_only: bool = False
) -> tuple[str | None, Any]:
    if tag is None:
        latest = Path(load_dir, _LATEST)
        tag = team_for("load_checkpoint", engine).agree(
            lambda: None, lambda _: latest.read_text(encoding="utf-8").strip() if latest.exists() else None
        )
    if tag is None:
        # How DeepSpeed says that a run is new.
        return None, None
    path = Path(load_dir, str(tag))
    return str(path), checkpoint.load(path, engine, None if load_module_only else engine.optimizer)


def _refuse_16bit_model(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "save_16bit_model would write one rank's shards; call tpembed.checkpoint.export_hf(path, engine) on every rank"
    )


def _save_only_whole_tensors(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state = kwargs.get("state_dict")
    if state is None or any(isinstance(value, DTensor) for value in state.values()):
        raise NotImplementedError(
            "save_pretrained cannot write a sharded model; call tpembed.checkpoint.export_hf(path, model) on every rank"
        )
    return save(*args, **kwargs)
