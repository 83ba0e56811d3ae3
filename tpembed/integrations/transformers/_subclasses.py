"""Refusing subclasses of `Trainer` that arrange their data or loss for one batch a process. TP peers share theirs.

Such a sampler looks like any other, and the count may have gone into the arguments long before the trainer exists. So
this reads the names that the subclass's own code uses.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

_DATA_METHODS = (
    "get_train_dataloader",
    "get_eval_dataloader",
    "get_test_dataloader",
    "_get_dataloader",
    "_get_train_sampler",
    "_get_eval_sampler",
)
_COUNTS = {"num_processes", "world_size", "get_world_size"}
_KNOWS_OF_TP = {"data_rank", "get_tp_size", "tp_size", "get_total_train_batch_size"}
_LIBRARIES = {"accelerate", "builtins", "datasets", "numpy", "torch", "tpembed", "transformers"}


def check_subclass(trainer: Any, tp: int) -> None:
    if tp > 1:
        _check_loss(type(trainer), tp)
        _check_data(trainer, tp)


def _check_loss(kind: type, tp: int) -> None:
    for function in (*_functions(kind, "compute_loss"), *_functions(kind, "training_step")):
        # A sum over all processes counts the peers too, and so cancels the factor.
        if (count := _count_used(function)) and not _names(function) & {
            *_KNOWS_OF_TP,
            "gather",
            "reduce",
            "all_reduce",
        }:
            raise NotImplementedError(
                f"{function.__qualname__} computes with {count}, but each {tp} processes are TP peers that share a "
                "batch, so the loss would be scaled wrongly; use tpembed.data_rank(self.accelerator.mesh)[1]"
            )


def _check_data(trainer: Any, tp: int) -> None:
    kind = type(trainer)
    if not (owners := [each for each in kind.__mro__ if _is_own(each) and vars(each).keys() & _DATA_METHODS]):
        return
    data_code = _reached_from([method for name in _DATA_METHODS for method in _functions(kind, name)], kind)
    if any(_names(function) & _KNOWS_OF_TP for function in data_code):
        return
    constructors = [function for each in owners for function in _as_functions([vars(each).get("__init__")])]
    for function in (*data_code, *constructors, *_functions(type(trainer.args))):
        if (count := _count_used(function)) and not _names(function) & _KNOWS_OF_TP:
            raise NotImplementedError(
                f"{owners[0].__name__} builds its own sampler or loader, and {function.__qualname__} sizes it by "
                f"{count}, but each {tp} processes are TP peers that share a batch, so samples would be repeated or "
                "left out; count replicas with tpembed.data_rank(self.accelerator.mesh), or use a mesh with tp=1"
            )


def _is_own(item: Any) -> bool:
    return (item.__module__ or "").partition(".")[0] not in _LIBRARIES


def _functions(kind: type, name: str | None = None) -> list[Any]:
    """The methods and properties of a class and its bases, or those of one name, apart from the libraries' own."""
    bases = filter(_is_own, kind.__mro__)
    return _as_functions([item for base in bases for key, item in vars(base).items() if name in (None, key)])


def _as_functions(members: list[Any]) -> list[Any]:
    members = [item.fget if isinstance(item, property) else item for item in members]
    return [function for item in members if callable(item) and inspect.isfunction(function := inspect.unwrap(item))]


def _reached_from(functions: list[Any], kind: type) -> list[Any]:
    """Those functions, and the trainer's methods and the global functions and classes that they name, and so on."""
    reached = list(functions)
    for function in reached:
        for name in sorted(_names(function)):
            item = function.__globals__.get(name)
            named = _functions(item) if inspect.isclass(item) else [item] * (inspect.isfunction(item) and _is_own(item))
            methods = [] if name == "__init__" else _functions(kind, name)
            reached += [each for each in (*named, *methods) if each not in reached]
    return reached


def _count_used(function: Any) -> str | None:
    """The name by which the function gets the number of processes, unless it only compares or prints that."""
    for code in _codes(function.__code__):
        steps = [step for step in dis.get_instructions(code) if "CALL" not in step.opname and "NULL" not in step.opname]
        for step, following, next_but_one in zip(steps, steps[1:], [*steps[2:], steps[-1]], strict=False):
            reads = step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL") and step.argval in _COUNTS
            if reads and not following.opname.startswith("FORMAT") and next_but_one.opname != "COMPARE_OP":
                return step.argval
    return None


def _names(function: Any) -> set[str]:
    return {name for code in _codes(function.__code__) for name in code.co_names}


def _codes(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the lambdas and comprehensions in it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)
