"""PyTorch's own tensor parallelism on a transformers model, with the loss taken from sharded logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from benchmarks.cases.loss import IGNORED


def shard(model: Any, mesh: DeviceMesh, sequence_parallel: bool) -> Any:
    between: Any = Shard(1) if sequence_parallel else Replicate()
    whole: Any = Replicate()
    plan: dict[str, Any] = {
        "model.embed_tokens": RowwiseParallel(input_layouts=whole, output_layouts=between),
        # One DTensor for a block's projections, so that their input's gradient takes one collective.
        "model.layers.*.self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": between}, desired_input_kwarg_layouts={"hidden_states": whole}
        ),
        "model.layers.*.mlp": PrepareModuleInput(input_layouts=between, desired_input_layouts=whole),
        "lm_head": ColwiseParallel(input_layouts=between, output_layouts=Shard(-1), use_local_output=False),
    }
    for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        plan[f"model.layers.*.{name}"] = ColwiseParallel()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        plan[f"model.layers.*.{name}"] = RowwiseParallel(output_layouts=between)
    for name in ("layers.*.input_layernorm", "layers.*.post_attention_layernorm", "norm") if sequence_parallel else ():
        plan[f"model.{name}"] = SequenceParallel()
    return parallelize_module(model, mesh, plan, src_data_rank=None)


def compile_layers(model: Any) -> None:
    for module in (*model.model.layers, model.model.norm):
        module.compile(fullgraph=True, dynamic=False)


def step(model: Any, ids: Tensor, labels: Tensor) -> Callable[[], Tensor]:
    """Both passes. It calls the layers itself, since the decoder would take a rank's tokens for the whole length."""
    decoder, labels = model.model, F.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
    positions = torch.arange(ids.shape[1], device=ids.device)[None]

    def run() -> Tensor:
        # The copy awaits the collective. A compiled layer would drop the gradient of one that is still pending.
        hidden = decoder.embed_tokens(ids).clone()
        angles = decoder.rotary_emb(hidden, positions)
        for layer in decoder.layers:
            hidden = layer(hidden, position_embeddings=angles)
        with loss_parallel():
            loss: Any = F.cross_entropy(model.lm_head(decoder.norm(hidden)).flatten(0, 1).float(), labels)
            loss.backward()
        return loss.detach().to_local()

    return run
