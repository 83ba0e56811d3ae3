"""transformers' output classes, for a causal model whose logits are deferred or absent."""

from typing import Any, NoReturn

import torch
from transformers import modeling_outputs
from transformers.utils import ModelOutput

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


class _Variant(ModelOutput):
    """Comes before a stock class among an output's bases. A pickle or a copy is of that class."""

    loss: Any
    logits: Any

    def __reduce__(self) -> Any:
        return type(self).__bases__[1], *super().__reduce__()[1:]


class _WithoutLogits(_Variant):
    """Its fields keep their positions. The stock class skips a field that is `None`."""

    def to_tuple(self) -> tuple[Any, ...]:
        others = [value for name, value in self.items() if name not in ("loss", "logits")]
        return self.loss, _ABSENT if self.logits is None else self.logits, *others

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int) and key == 1 and self.logits is None:
            raise RuntimeError(_NO_LOGITS)
        if isinstance(key, str) and key == "logits" and self.logits is None:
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


def _variants(variant: type) -> dict[str, type]:
    """By the name of the stock class. They are made at import, since `torch.compile` cannot trace that."""
    stocks = (modeling_outputs.CausalLMOutputWithPast, modeling_outputs.CausalLMOutputWithCrossAttentions)
    return {
        stock.__name__: type(stock.__name__ + variant.__name__[1:], (variant, stock), {"__module__": __name__})
        for stock in stocks
    }


WITHOUT_LOGITS, WITH_DEFERRED_LOGITS = _variants(_WithoutLogits), _variants(_WithDeferredLogits)
