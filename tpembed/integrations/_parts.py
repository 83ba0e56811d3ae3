"""Which modules of a model are replaced, by path."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import permutations

from torch import nn

from tpembed.nn._mlp_source import PROJECTIONS


@dataclass
class Parts:
    embedding: str | None = None
    head: str | None = None
    mlps: list[str] = field(default_factory=list)
    projections: tuple[str, ...] = PROJECTIONS
    attentions: list[str] = field(default_factory=list)
    # Known only for the transformers families: the module that runs the embedding and the layers.
    decoder: str | None = None
    # Why something stays replicated, by what it is.
    left_alone: dict[str, str] = field(default_factory=dict)

    def paths(self) -> list[str]:
        return [path for path in (self.embedding, self.head, *self.mlps, *self.attentions) if path is not None]

    def tied(self, model: nn.Module) -> bool:
        if self.embedding is None or self.head is None:
            return False
        return model.get_submodule(self.embedding).weight is model.get_submodule(self.head).weight

    def check_ties(self, model: nn.Module) -> None:
        parameters = list(model.named_parameters(remove_duplicate=False))
        uses = Counter(id(parameter) for _, parameter in parameters)
        if self.tied(model):
            uses[id(model.get_parameter(f"{self.head}.weight"))] -= 1
        replaced = {id(parameter) for path in self.paths() for parameter in model.get_submodule(path).parameters()}
        if shared := [name for name, parameter in parameters if id(parameter) in replaced and uses[id(parameter)] > 1]:
            raise NotImplementedError(
                f"of the parts to shard, only the head and the embedding may be tied, and only to each other, "
                f"but {', '.join(shared)} share weights"
            )


def named_parts(
    model: nn.Module, embedding: str | None, mlps: str | Sequence[str], head: str | None, projections: Sequence[str]
) -> Parts:
    def only(argument: str, pattern: str | None) -> str | None:
        if pattern is None:
            return None
        first, *others = _matches(model, argument, pattern)
        if others:
            raise ValueError(f"{argument}={pattern!r} must name one module, but it names {first} and {others[0]}")
        return first

    patterns = mlps if isinstance(mlps, list | tuple) else [mlps]
    paths = dict.fromkeys(path for pattern in patterns for path in _matches(model, "mlps", pattern))
    parts = Parts(only("embedding", embedding), only("head", head), list(paths), tuple(projections))
    for outer, inner in permutations(parts.paths(), 2):
        if f"{inner}.".startswith(f"{outer}."):
            raise ValueError(f"{inner} is named twice, or lies within another part")
    return parts


def _matches(model: nn.Module, argument: str, pattern: object) -> list[str]:
    """A wildcard matches within one component of a path, so `blocks.*` is the blocks and not all that they hold."""
    if not isinstance(pattern, str):
        raise TypeError(f"{argument} takes a module's name, as named_modules gives it, not a {type(pattern).__name__}")
    wanted = pattern.split(".")
    paths = [path.split(".") for path, _ in model.named_modules(remove_duplicate=False) if path]
    found = [".".join(path) for path in paths if len(path) == len(wanted) and all(map(fnmatchcase, path, wanted))]
    if not found:
        raise ValueError(f"{argument}={pattern!r} names no submodule of {type(model).__name__}")
    return found
