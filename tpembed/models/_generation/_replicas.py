"""Generating on replicas that shard their weights with FSDP, and so must make every forward pass together.

transformers' `synced_gpus` keeps a finished replica decoding. That overruns its cache or its last token, misses the
passes of guidance, chunked prefill and assistants, and waits for the whole job even where no weights are shared. Here
a replica announces each pass, and one that needs another pass, or none, joins in with a single token.

This uses transformers' private `_has_unfinished_sequences`.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from tpembed.distributed._layout import Layout, sharded_over
from tpembed.models._generation._settings import PeersDisagreeError
from tpembed.models._scope import attributes

# A pass is announced as one number, made of the model's place in the list and its layers, which early exit varies.
_NO_PASS, _MOST_LAYERS = 0, 1 << 20


@contextmanager
def replicas_in_step(models: list[Any], layout: Layout) -> Iterator[None]:
    """For one call to `generate`. `models` has the model, and its assistant if it has one."""
    with ExitStack() as scope:
        # A single token would not pass through the same layers as a step of an encoder-decoder model.
        models = [model for model in models if not model.config.is_encoder_decoder]
        for model in models:
            scope.enter_context(attributes(model, _has_unfinished_sequences=_goes_on_alone))
        groups = {model: group for model in models if (group := fsdp_group(model, layout)) is not None}
        if not groups:
            yield
            return
        passes = _Passes(list(groups), next(iter(groups.values())), layout.device(None))
        for model in groups:
            scope.enter_context(model.register_forward_pre_hook(passes.announce, with_kwargs=True, prepend=True))
        try:
            yield
        except PeersDisagreeError:
            # The other replicas still need this one's weights. Any other error may have come halfway through a pass.
            passes.wait_for(_NO_PASS)
            raise
        passes.wait_for(_NO_PASS)


def fsdp_group(model: nn.Module, layout: Layout) -> dist.ProcessGroup | None:
    """The replicas from which the model gathers its weights, if there are any."""
    peers = dist.get_process_group_ranks(layout.group)
    for unit in (module for module in model.modules() if isinstance(module, FSDPModule)):
        for group in (group for weight in unit.parameters() for group in sharded_over(weight)):
            if dist.get_process_group_ranks(group) != peers:
                return group
    return None


def _goes_on_alone(this_peer_finished: bool, *args: Any, **kwargs: Any) -> bool:
    return not this_peer_finished


class _Passes:
    def __init__(self, models: list[Any], group: dist.ProcessGroup, device: torch.device) -> None:
        self._models, self._group, self._device = models, group, device
        self._rows, self._joining = 1, False

    @torch.compiler.disable
    def announce(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._joining:
            return
        inputs = (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        # PEFT's `adapter_names` expects this many in every pass.
        self._rows = next((len(each) for each in inputs if each is not None), 1)
        self.wait_for(self._models.index(model) * _MOST_LAYERS + model.config.get_text_config().num_hidden_layers)

    def wait_for(self, wanted: int) -> None:
        """Join the other replicas' passes until they are ready for this one."""
        while True:
            chosen = torch.tensor(wanted, device=self._device)
            dist.all_reduce(chosen, dist.ReduceOp.MAX, self._group)
            if (number := int(chosen)) == wanted:
                return
            self._join(self._models[number // _MOST_LAYERS], number % _MOST_LAYERS)

    @torch.no_grad()
    def _join(self, model: Any, layers: int) -> None:
        config = model.config.get_text_config()
        own_layers, config.num_hidden_layers, self._joining = config.num_hidden_layers, layers, True
        try:
            model(input_ids=torch.zeros(self._rows, 1, dtype=torch.long, device=self._device), use_cache=False)
        finally:
            config.num_hidden_layers, self._joining = own_layers, False
