"""transformers' output classes, for a causal model whose logits are deferred or absent."""

import functools
import logging
import sys
from typing import Any, NoReturn

import torch
from transformers import modeling_outputs
from transformers.utils import ModelOutput

from tpembed.models.families import FAMILIES
from tpembed.ops.loss._deferred import DeferredTensor

_NO_LOGITS = (
    "the model computed its loss without logits, as it does with labels in training mode or with "
    'logits="never"; to get them, pass logits="always" to tpembed.parallelize or tpembed.from_pretrained'
)


class _AbsentLogits:
    """Holds the logits' place in a tuple, so that no other field moves there. Any use of it raises."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NO_LOGITS)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(_NO_LOGITS)

    __getitem__ = __array__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = __pow__ = __matmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(_NO_LOGITS)

    def __repr__(self) -> str:
        return f"<{_NO_LOGITS}>"


_ABSENT = _AbsentLogits()


@functools.cache
def _explain_once() -> None:
    logging.getLogger("tpembed").warning("tpembed: output.logits is None, because %s", _NO_LOGITS)


class _Variant(ModelOutput):
    """Comes before a stock class among an output's bases. A pickle or a copy is of that class."""

    loss: Any
    logits: Any

    def __reduce__(self) -> Any:
        return type(self).__bases__[1], *super().__reduce__()[1:]


class _WithoutLogits(_Variant):
    """Its fields keep their positions. The stock class skips a field that is `None`."""

    # The constructor reads every field.
    _is_built = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not torch.compiler.is_compiling():
            self._is_built = True

    @property
    def logits(self) -> Any:
        # Programs test it for `None`, so it cannot raise. One that uses it gets an error that names no cause.
        is_absent = self.__dict__["logits"] is None and self._is_built and not torch.compiler.is_compiling()
        # FSDP reads every field.
        if is_absent and not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            _explain_once()
        return self.__dict__["logits"]

    @logits.setter
    def logits(self, value: Any) -> None:
        self.__dict__["logits"] = value

    def to_tuple(self) -> tuple[Any, ...]:
        before = self._places_before_logits()
        others = [value for name, value in self.items() if name != "logits"]
        return *others[:before], _ABSENT if (logits := self.__dict__["logits"]) is None else logits, *others[before:]

    def _places_before_logits(self) -> int:
        """The loss, and in some models others, such as the routers'."""
        names = list(self.__dataclass_fields__)
        return sum(name in self for name in names[: names.index("logits")])

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int) and key == self._places_before_logits() and self.__dict__["logits"] is None:
            raise RuntimeError(_NO_LOGITS)
        if isinstance(key, str) and key == "logits" and self.__dict__["logits"] is None:
            raise KeyError(_NO_LOGITS)
        return super().__getitem__(key)


class _WithDeferredLogits(_Variant):
    """Gives a plain tensor to whoever asks for the logits. Code that walks all its items gets the stand-in."""

    @property
    @torch.compiler.disable
    def logits(self) -> Any:
        if isinstance(logits := vars(self)["logits"], DeferredTensor):
            self["logits"] = logits.value()
        return vars(self)["logits"]

    @logits.setter
    def logits(self, value: Any) -> None:
        self.__dict__["logits"] = value

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return tuple(self[name] for name in list(self)[key])
        name = key if isinstance(key, str) else list(self)[key]
        return self.logits if name == "logits" else super().__getitem__(name)

    def __reduce__(self) -> Any:
        self["logits"] = self.logits
        return super().__reduce__()


def without_logits(stock: type) -> type:
    return _variant(_WithoutLogits, stock)


def with_deferred_logits(stock: type) -> type:
    return _variant(_WithDeferredLogits, stock)


def _variant(variant: type, stock: type) -> type:
    if (variant, stock) not in _classes:
        _classes[variant, stock] = type(
            stock.__name__ + variant.__name__[1:], (variant, stock), {"__module__": __name__}
        )
    return _classes[variant, stock]


_classes: dict[tuple[type, type], type] = {}
# The families' are made at import, since `torch.compile` cannot trace that.
for _stock in {getattr(modeling_outputs, entry.output_class) for entry in FAMILIES.values()}:
    without_logits(_stock), with_deferred_logits(_stock)
