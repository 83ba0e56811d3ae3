"""Refusing subclasses of `Trainer` that arrange their data or loss for one batch a rank. TP peers share theirs.

The accelerator counts replicas, but `args.world_size` and `torch.distributed` count ranks. A sampler that is sized by
those looks like any other, and the count may have gone into the arguments long before the trainer exists. So this reads
the names that the subclass's own code uses.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import transformers
from torch.utils.data import DistributedSampler, Sampler

_DATA_METHODS = (
    "get_train_dataloader",
    "get_eval_dataloader",
    "get_test_dataloader",
    "_get_dataloader",
    "_get_train_sampler",
    "_get_eval_sampler",
)
# Accelerate's global state, whose `num_processes` counts ranks.
_STATES = ("state", "distributed_state", "PartialState", "AcceleratorState")
_KNOWS_OF_TP = {"data_rank", "mesh", "tp_size", "get_total_train_batch_size"}


def check_subclass(trainer: Any, base: type, tp: int) -> None:
    """Read the classes that `trainer` has beyond `base`."""
    if tp > 1:
        classes = _beyond(type(trainer), base)
        _check_loss(classes, tp)
        _check_data(classes, _beyond(type(trainer.args), transformers.TrainingArguments), tp)


def _check_loss(classes: list[type], tp: int) -> None:
    for function in _methods(classes, "compute_loss", "training_step"):
        names, count = _names(function), _rank_count(function)
        if names & _KNOWS_OF_TP:
            continue
        # A sum over all ranks counts the peers too, so it goes with the number of ranks, and only with that.
        if count and "all_reduce" not in names:
            raise NotImplementedError(
                f"{function.__qualname__} computes with {count}, but each {tp} ranks are TP peers that share a batch, "
                "so the loss would be scaled wrongly; use self.accelerator.num_processes, which counts replicas"
            )
        if not count and {"all_reduce", "num_processes"} <= names:
            raise NotImplementedError(
                f"{function.__qualname__} computes with all_reduce, which counts ranks, and num_processes, which "
                f"counts replicas of {tp} TP peers, so the loss would be scaled wrongly; use self.accelerator.reduce"
            )


def _check_data(classes: list[type], arguments: list[type], tp: int) -> None:
    if not (owners := [each for each in classes if vars(each).keys() & _DATA_METHODS]):
        return
    data_code = _reached_from(_methods(classes, *_DATA_METHODS), classes)
    if any(_names(function) & _KNOWS_OF_TP for function in data_code):
        return
    for function in (*data_code, *_methods(owners, "__init__"), *_methods(arguments)):
        if (count := _rank_count(function)) and not _names(function) & _KNOWS_OF_TP:
            raise NotImplementedError(
                f"{owners[0].__name__} builds its own sampler or loader, and {function.__qualname__} sizes it by "
                f"{count}, but each {tp} ranks are TP peers that share a batch, so samples would be repeated or left "
                "out; count replicas with self.accelerator.num_processes and process_index, or use a mesh with tp=1"
            )


def _beyond(kind: type, base: type) -> list[type]:
    return [each for each in kind.__mro__ if each not in base.__mro__]


def _methods(classes: list[type], *names: str) -> list[Any]:
    """The functions of the classes' methods and properties: those with these names, or all."""
    members = [item for kind in classes for name, item in vars(kind).items() if name in names or not names]
    members = [item.fget if isinstance(item, property) else item for item in members]
    return [function for item in members if callable(item) and inspect.isfunction(function := inspect.unwrap(item))]


def _reached_from(functions: list[Any], classes: list[type]) -> list[Any]:
    """Those functions, and the methods, global functions and classes that they name, and so on.

    What the subclass's files import is read but not followed, since libraries count ranks for reasons of their own.
    """
    files = {id(method.__globals__) for method in _methods(classes)}
    reached = list(functions)
    for function in (each for each in reached if id(each.__globals__) in files):
        for name in sorted(_names(function) - {"__init__"}):
            item = function.__globals__.get(name)
            named = [item] if inspect.isfunction(item) else []
            if inspect.isclass(item):
                # `prepare` checks a `DistributedSampler` by its actual count.
                is_sampler = Sampler in item.__mro__ and DistributedSampler not in item.__mro__
                named = [each for each in _methods(list(item.__mro__)) if is_sampler or id(each.__globals__) in files]
            reached += [each for each in (*named, *_methods(classes, name)) if each not in reached]
    return reached


def _rank_count(function: Any) -> str | None:
    """The name by which the function gets the number of ranks, unless it only compares or prints that."""
    for code in _codes(function.__code__):
        steps = [step for step in dis.get_instructions(code) if "CALL" not in step.opname and "NULL" not in step.opname]
        steps = [steps[0], *steps, steps[-1]]
        for before, step, after, next_but_one in zip(steps, steps[1:], steps[2:], steps[3:], strict=False):
            if step.opname not in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"):
                continue
            of_state = step.argval == "num_processes" and before.argval in _STATES
            counts = of_state or step.argval in ("world_size", "get_world_size")
            if counts and not after.opname.startswith("FORMAT") and next_but_one.opname != "COMPARE_OP":
                return f"{before.argval}.num_processes" if of_state else step.argval
    return None


def _names(function: Any) -> set[str]:
    return {name for code in _codes(function.__code__) for name in code.co_names}


def _codes(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the lambdas and comprehensions in it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)
