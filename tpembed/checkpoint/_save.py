"""Saving a checkpoint: the ranks agree on a plan, each writes its own files, and the first rank commits them."""

import json
import operator
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tpembed.checkpoint import _background, _runs
from tpembed.checkpoint._contents import Contents, join
from tpembed.checkpoint._engine import EngineSave, engine_of, sole_optimizer
from tpembed.checkpoint._model import histories_of, store_group
from tpembed.checkpoint._optimizer import Optimizers, listed
from tpembed.checkpoint._storage import _folder
from tpembed.checkpoint._storage._claim import blaming_another_writer, claim
from tpembed.checkpoint._storage._files import Outgoing, blocks_of, write_tensors
from tpembed.checkpoint._storage._limits import check_index_size
from tpembed.distributed.agreement._history import check_histories
from tpembed.distributed.agreement._protocol import agree
from tpembed.distributed.agreement._store import StoreGroup


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    step: int | None = None,
    keep: int | None = None,
    background: bool = False,
    trainable_only: bool = False,
) -> None:
    """Save the model, the optimizer, the random state and `extra` in the folder `path`. Call it on every rank.

    A checkpoint that is already there stays loadable until the new one is complete. Every rank raises, and nothing is
    written, if another job is writing there or if the ranks' copies of a weight differ.

    Args:
        optimizer: One optimizer, or a list of them.
        extra: Numbers, strings, bytes, tensors, arrays and containers of them, such as a scheduler's `state_dict()`.
        step: Treat `path` as a run folder, and save in its subfolder for this step. `latest` finds it again.
        keep: With `step`, then delete earlier steps, so that this many checkpoints remain.
        background: Return once this rank's shards are copied to CPU memory, and write them in a thread. If that fails,
            `wait` raises the error, as does the next `save`, `load`, `latest` or `export_hf`.
        trainable_only: Store only checksums of the base model's frozen parameters. `load` then needs a model that has
            the same values in them.
    """
    _background.wait()

    def folder() -> Path:
        if keep is not None:
            _integer("keep", keep, 1)
            if step is None:
                raise ValueError("keep needs step, which makes path a run folder")
        place = _folder.absolute(path)
        return place if step is None else _runs.step_folder(place, _integer("step", step, 0))

    def prune(saved: Path) -> None:
        if keep is not None:
            _runs.prune(saved, int(keep))

    saving = Saving(store_group("checkpoint.save", model), folder, model, optimizer, extra, trainable_only)
    if background:
        saving.copy_to_cpu()
        _background.start(lambda: saving.write(prune))
    else:
        saving.write(prune)


def _integer(name: str, value: Any, least: int) -> int:
    with suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def _start_engine_save(ranks: StoreGroup, model: nn.Module, optimizers: list[Optimizer]) -> EngineSave | None:
    """Collect an engine's state to save. The ranks first check that they will all run the same collectives."""
    if (engine := engine_of(model)) is None:
        return None

    def check() -> bool:
        if (optimizer := sole_optimizer(optimizers)) is not None:
            engine.check_optimizer(optimizer)
        return optimizer is None

    def compare(lacking: dict[int, bool]) -> None:
        if odd := [rank for rank in lacking if lacking[rank] != lacking[0]]:
            raise ValueError(f"only one of ranks 0 and {odd[0]} passed an optimizer")

    agree(ranks, check, compare)
    return engine.start_save(bool(optimizers))


class Saving:
    """A save that the ranks have agreed on. Whatever can fail on one rank alone runs inside `agree`."""

    def __init__(
        self,
        ranks: StoreGroup,
        folder: Callable[[], Path],
        model: nn.Module,
        optimizer: Optimizers,
        extra: Any,
        trainable_only: bool = False,
    ) -> None:
        self._ranks, optimizers = ranks, listed(optimizer)
        # What the first rank holds until the save ends: its claims, and the duty to delete unused files.
        self._held = ExitStack()
        check_histories(histories_of(model), ranks)
        contents = Contents(ranks, _start_engine_save(ranks, model, optimizers))

        def describe() -> dict[str, Any]:
            self.folder = folder()
            return {"folder": str(self.folder.resolve()), **contents.describe(model, optimizers, extra, trainable_only)}

        def assign(descriptions: dict[int, Any]) -> list[dict[str, list[str]]]:
            if len(folders := sorted({each["folder"] for each in descriptions.values()})) > 1:
                raise ValueError(f"all ranks must save to one folder, not to {folders[0]} and {folders[1]}")
            index, duties = join(list(descriptions.values()), ranks.token)
            self._version = _folder.version_for(index)
            self._index = json.dumps(index).encode()
            check_index_size(self.folder, len(self._index), sum(map(len, duties)))
            for each in dict.fromkeys([_runs.run_of(self.folder), self.folder]):
                self._held.enter_context(claim(each))
            self._held.callback(_folder.sweep, self.folder, ranks.token)
            _folder.prepare(self.folder, ranks.token)
            return duties

        with self._released_on_error():
            duties = agree(ranks, describe, assign)[ranks.rank]
        self._files = {file: {name: contents.shards[name] for name in names} for file, names in duties.items()}

    def copy_to_cpu(self) -> None:
        """Copy the shards to CPU memory, so that training may change the originals and writing makes no CUDA call."""

        def copy() -> None:
            for shards in self._files.values():
                shards.update({name: shard.to("cpu", copy=True) for name, shard in shards.items()})

        with self._released_on_error():
            agree(self._ranks, copy)

    def write(self, afterwards: Callable[[Path], None] = lambda folder: None) -> None:
        """Write this rank's files and commit the checkpoint. `afterwards` then runs on the first rank."""

        def write_own_files() -> dict[str, Any]:
            # NFS may remember that the folder was missing when this rank looked, until the rank tries to create it.
            self.folder.mkdir(parents=True, exist_ok=True)
            records = {}
            for file, shards in self._files.items():
                tensors = [Outgoing(name, shard.dtype, shard.shape, blocks_of(shard)) for name, shard in shards.items()]
                with blaming_another_writer(self.folder):
                    records[file] = write_tensors(self.folder / file, tensors, self._ranks.heartbeat)
            return records

        def commit(records: dict[int, Any]) -> None:
            files = {file: record for each in records.values() for file, record in each.items()}
            fields = {"version": self._version, **_runs.place_in_run(self.folder)}
            _folder.commit(self.folder, self._ranks.token, self._index, files, fields)
            _folder.sweep(self.folder)
            afterwards(self.folder)
            self._held.close()

        try:
            with self._released_on_error():
                agree(self._ranks, write_own_files, commit)
        finally:
            self._files.clear()

    @contextmanager
    def _released_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._held.close()
            raise
