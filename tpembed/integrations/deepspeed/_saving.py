"""Replacing an engine instance's save and load methods, which know nothing of TP shards."""

import os
from types import MethodType
from typing import Any

from tpembed import checkpoint
from tpembed.checkpoint._model import store_group
from tpembed.checkpoint._storage._claim import claim
from tpembed.checkpoint._storage._folder import expanded
from tpembed.distributed.agreement._protocol import agree

_LATEST = "latest"


def adapt(engine: Any) -> None:
    engine.save_checkpoint = MethodType(_save_checkpoint, engine)
    engine.load_checkpoint = MethodType(_load_checkpoint, engine)
    engine.save_16bit_model = _refuse_16bit_model


def _save_checkpoint(
    engine: Any, save_dir: str | os.PathLike[str], tag: Any = None, client_state: Any = None, save_latest: bool = True
) -> bool:
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    run = expanded(save_dir)
    checkpoint.save(run / tag, engine, engine.optimizer, extra=client_state or {})

    def point_to_it(results: object) -> None:
        with claim(run):
            draft = run / f"{_LATEST}.draft"
            draft.write_text(tag, encoding="utf-8")
            draft.replace(run / _LATEST)

    if save_latest:
        agree(store_group("save_checkpoint", engine), lambda: None, point_to_it)
    return True


def _load_checkpoint(
    engine: Any, load_dir: str | os.PathLike[str], tag: Any = None, *, load_module_only: bool = False
) -> tuple[str | None, Any]:
    run = expanded(load_dir)
    if tag is None:
        latest = run / _LATEST
        tag = agree(
            store_group("load_checkpoint", engine),
            lambda: None,
            lambda _: latest.read_text(encoding="utf-8").strip() if latest.exists() else None,
        )
    if tag is None:
        # DeepSpeed's return value when there is no checkpoint yet.
        return None, None
    path = run / str(tag)
    return str(path), checkpoint.load(path, engine, None if load_module_only else engine.optimizer)


def _refuse_16bit_model(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "save_16bit_model would write one rank's shards; call tpembed.checkpoint.export_hf(path, engine) on every rank"
    )
