"""The peers for a whole model. Each changes the model that it is given, and returns a function that gives its loss."""

from collections.abc import Callable
from importlib import import_module
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import fp8_rivals
from benchmarks.batches import Batch
from benchmarks.cases.loss import IGNORED, eager_loss
from benchmarks.steps import compiled

Loss = Callable[[], Tensor]
Peer = Callable[[Any, Batch], Loss]
# Its fastest setting, which takes more memory than its default.
LIGER_LOSS = {"chunk_mem_const": 32}


def stock(model: Any, batch: Batch) -> Loss:
    return lambda: model(**batch.inputs).loss


def liger(model: Any, batch: Batch) -> Loss:
    """Liger also patches transformers' globals. Those are put back, and its RoPE holds only during its own passes."""
    family, prefix = model.config.model_type, type(model).__name__.removesuffix("ForCausalLM")
    apply = getattr(import_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{family}")
    modeling = import_module(type(model).__module__)
    patched = ("apply_rotary_pos_emb", f"{prefix}RMSNorm", f"{prefix}MLP", f"{prefix}Experts")
    with mock.patch.multiple(modeling, **{name: vars(modeling)[name] for name in patched if name in vars(modeling)}):
        apply(model=model)
        rope = modeling.apply_rotary_pos_emb
    _choose_attention(model, batch)

    def loss() -> Tensor:
        with mock.patch.object(modeling, "apply_rotary_pos_emb", rope):
            return model(**batch.tuned_inputs, **LIGER_LOSS).loss

    return loss


def all_compiled(model: Any, batch: Batch) -> Loss:
    return _compiled_layers(model, batch, compiled(eager_loss))


def compiled_with_ligers_loss(model: Any, batch: Batch) -> Loss:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return _compiled_layers(model, batch, lambda *args: liger_fused_linear_cross_entropy(*args, **LIGER_LOSS))


def torchao(model: Any, batch: Batch) -> Loss:
    """Every linear layer but the head is in fp8."""
    fp8_rivals.to_float8(model.model)
    return all_compiled(model, batch)


def _compiled_layers(model: Any, batch: Batch, head_and_loss: Callable[..., Tensor]) -> Loss:
    """Compile the decoder layers, which share one graph, and the norm after them."""
    _choose_attention(model, batch)
    for module in (*model.model.layers, model.model.norm):
        module.compile(fullgraph=True, dynamic=False)
    inputs = dict(batch.tuned_inputs)
    labels = F.pad(inputs.pop("labels")[:, 1:], (0, 1), value=IGNORED).flatten()
    return lambda: head_and_loss(model.model(**inputs).last_hidden_state.flatten(0, 1), model.lm_head.weight, labels)


def _choose_attention(model: Any, batch: Batch) -> None:
    if batch.is_packed:
        from transformers import AttentionInterface

        # transformers builds no mask for a function that has none registered.
        AttentionInterface.register("varlen", varlen_attention)
        model.config._attn_implementation = "varlen"


def varlen_attention(
    module: object, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    """PyTorch's own FlashAttention on the documents of one row. It has no CPU kernel, so there a mask stands in."""
    offsets, longest = kwargs["cu_seq_lens_q"], kwargs["max_length_q"]
    if query.device.type == "cpu":
        documents = (torch.arange(query.shape[2])[:, None] >= offsets).sum(1)
        allowed = (documents[:, None] == documents).tril()
        out = F.scaled_dot_product_attention(query, key, value, allowed, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None
    # Not `[0]`, whose backward pass would copy the gradient.
    rows = [each.squeeze(0).transpose(0, 1) for each in (query, key, value)]
    options = {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False, "scale": scaling}
    return torch.ops.aten._flash_attention_forward(*rows, offsets, offsets, longest, longest, **options)[0][None], None
