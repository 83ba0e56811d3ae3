"""`resize_token_embeddings` on a sharded model. transformers' own method does the work, on whole copies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from tpembed.distributed._parameters import copy_parameter
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._settings import ranks_agree
from tpembed.distributed.tensor._parts import whole
from tpembed.distributed.tensor._replaced import replacing_parameters
from tpembed.nn import VocabParallelEmbedding, VocabParallelLMHead
from tpembed.training._data_parallel import is_data_parallel


def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> nn.Module:
    """Call it on every rank. The new rows are those that the first TP rank draws."""
    embedding, head = self.get_input_embeddings(), self.get_output_embeddings()
    plan = getattr(vars(self).get("_tpembed_state"), "plan", None)
    parts = embedding, head, *map(self.get_submodule, () if plan is None else plan.more_embeddings)
    layers = [each for each in parts if isinstance(each, VocabParallelEmbedding | VocabParallelLMHead)]
    if not layers:
        return type(self).resize_token_embeddings(self, *args, **kwargs)
    layout = layers[0]._layout
    with ranks_agree("resize_token_embeddings", Ranks.tp_peers(layout)) as settings:
        if any(map(is_data_parallel, self.modules())) or type(layers[0]._parameters) is not dict:
            raise NotImplementedError("call resize_token_embeddings before data_parallel or DeepSpeed takes the model")
        if head is None and "_tpembed_state" not in vars(self):
            raise NotImplementedError(
                "call resize_token_embeddings on the whole model, so that its head is resized too"
            )
        settings.update(arguments=[args, kwargs])
    with replacing_parameters(self):
        with _plain_in_place_of(layers, self) as plain:
            type(self).resize_token_embeddings(self, *args, **kwargs)
        copies: dict[int, nn.Parameter] = {}
        for layer, source in zip(layers, plain, strict=True):
            for name, value in source.named_parameters():
                if id(value) not in copies:
                    copies[id(value)] = copy_parameter(value, 0, layout, value.device, None)
                setattr(layer, name, copies[id(value)])
            if isinstance(layer, VocabParallelEmbedding):
                layer.num_embeddings, layer.padding_idx = len(source.weight), source.padding_idx
            else:
                layer.out_features = len(source.weight)
    return embedding


@contextmanager
def _plain_in_place_of(layers: list[Any], model: nn.Module) -> Iterator[list[Any]]:
    """Put plain copies of the layers into the model. Afterwards, the list has what was there at the end."""
    paths = [next(path for path, module in model.named_modules() if module is layer) for layer in layers]
    copies: dict[int, nn.Parameter] = {}
    for path, layer in zip(paths, layers, strict=True):
        plain: Any = (
            nn.Linear(1, 1, layer.bias is not None, "meta")
            if isinstance(layer, nn.Linear)
            else nn.Embedding(1, 1, device="meta")
        )
        vars(plain).update({name: getattr(layer, name) for name in plain.__constants__})
        for name, stored in layer.named_parameters(recurse=False):
            if id(stored) not in copies:
                copies[id(stored)] = nn.Parameter(whole(stored).detach(), stored.requires_grad)
            setattr(plain, name, copies[id(stored)])
        model.set_submodule(path, plain)
    results: list[Any] = []
    try:
        yield results
        results += map(model.get_submodule, paths)
    finally:
        for path, layer in zip(paths, layers, strict=True):
            model.set_submodule(path, layer)
