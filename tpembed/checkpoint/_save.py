"""Saving a checkpoint: the ranks agree on a plan, each writes its own files, and the first rank commits them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tpembed.checkpoint import _background, _folder, _runs
from tpembed.checkpoint._contents import Contents, join
from tpembed.checkpoint._engine import EngineSave, engine_of
from tpembed.checkpoint._files import Outgoing, blocks_of, write_tensors
from tpembed.checkpoint._model import store_group
from tpembed.distributed.agreement._protocol import agree
from tpembed.distributed.agreement._store import StoreGroup


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    step: int | None = None,
    keep: int | None = None,
    background: bool = False,
) -> None:
    """Save the model, the optimizer, the random state and `extra` in the folder `path`. Call it on every rank.

    A checkpoint that is already there stays loadable until the new one is complete.

    Args:
        extra: Numbers, strings, bytes, tensors, arrays and containers of them, such as a scheduler's `state_dict()`.
        step: Treat `path` as a run folder, and save in its subfolder for this step. `latest` finds it again.
        keep: With `step`, then delete earlier steps, so that this many checkpoints remain.
        background: Return once this rank's shards are copied to CPU memory, and write them in a thread. If that fails,
            `wait` raises the error, as does the next `save`, `load`, `latest` or `export_hf`.
    """
    _background.wait()

    def folder() -> Path:
        for name, value, least in (("step", step, 0), ("keep", keep, 1)):
            if value is not None and (type(value) is not int or value < least):
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
        if keep is not None and step is None:
            raise ValueError("keep needs step, which makes path a run folder")
        return _folder.absolute(path) if step is None else _runs.step_folder(_folder.absolute(path), step)

    def prune(saved: Path) -> None:
        if step is not None and keep is not None:
            _runs.prune(saved.parent, step, keep)

    saving = Saving(store_group("checkpoint.save", model), folder, model, optimizer, extra)
    if background:
        saving.copy_to_cpu()
        _background.start(lambda: saving.write(prune))
    else:
        saving.write(prune)


def _start_engine_save(ranks: StoreGroup, model: nn.Module, optimizer: Optimizer | None) -> EngineSave | None:
    """Collect an engine's state to save. The ranks first check that they will all run the same collectives."""
    if (engine := engine_of(model)) is None:
        return None

    def check() -> bool:
        if optimizer is not None:
            engine.check_optimizer(optimizer)
        return optimizer is None

    def compare(lacking: dict[int, bool]) -> None:
        if odd := [rank for rank in lacking if lacking[rank] != lacking[0]]:
            raise ValueError(f"only one of ranks 0 and {odd[0]} passed an optimizer")

    agree(ranks, check, compare)
    return engine.start_save(optimizer is not None)


class Saving:
    """A save that the ranks have agreed on. Whatever can fail on one rank alone runs inside `agree`."""

    def __init__(
        self, ranks: StoreGroup, folder: Callable[[], Path], model: nn.Module, optimizer: Optimizer | None, extra: Any
    ) -> None:
        self._ranks = ranks
        contents = Contents(_start_engine_save(ranks, model, optimizer))

        def describe() -> dict[str, Any]:
            self.folder = folder()
            return {"folder": str(self.folder.resolve()), **contents.describe(model, optimizer, extra)}

        def assign(descriptions: dict[int, Any]) -> list[dict[str, list[str]]]:
            if len(folders := sorted({each["folder"] for each in descriptions.values()})) > 1:
                raise ValueError(f"all ranks must save to one folder, not to {folders[0]} and {folders[1]}")
            self._index, duties = join(list(descriptions.values()), ranks.token)
            _folder.prepare(self.folder)
            return duties

        duties = agree(ranks, describe, assign)[ranks.rank]
        self._files = {file: {name: contents.shards[name] for name in names} for file, names in duties.items()}

    def copy_to_cpu(self) -> None:
        """Copy the shards to CPU memory, so that training may change the originals and writing makes no CUDA call."""

        def copy() -> None:
            for shards in self._files.values():
                shards.update({name: shard.to("cpu", copy=True) for name, shard in shards.items()})

        agree(self._ranks, copy)

    def write(self, afterwards: Callable[[Path], None] = lambda folder: None) -> None:
        """Write this rank's files and commit the checkpoint. `afterwards` then runs on the first rank."""

        def write_own_files() -> dict[str, Any]:
            records = {}
            for file, shards in self._files.items():
                tensors = [Outgoing(name, shard.dtype, shard.shape, blocks_of(shard)) for name, shard in shards.items()]
                records[file] = write_tensors(self.folder / file, tensors, self._ranks.heartbeat)
            return records

        def commit(records: dict[int, Any]) -> None:
            files = {file: record for each in records.values() for file, record in each.items()}
            _folder.commit(self.folder, self._ranks.token, self._index, files)
            _folder.sweep(self.folder)
            afterwards(self.folder)

        try:
            agree(self._ranks, write_own_files, commit)
        except Exception:
            if self._ranks.rank == 0:
                _folder.sweep(self.folder)
            raise
        finally:
            self._files.clear()
