"""Token and position rows for a flat batch: prefill beside decode on the device, and a decode step on the host."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import tpembed
from benchmarks import data, deepspeed_ragged
from benchmarks.case import Case, Rivals, Step, Workload
from benchmarks.cases.lookup import ID_SETS
from benchmarks.records import FLOOR, OURS
from benchmarks.steps import compiled

PREFILLS = 8


def cases(smoke: bool) -> list[Case]:
    tokens, decodes, positions = (96, 8, 64) if smoke else (8192, 64, 4096)
    tables = [(256, 16)] if smoke else [(32000, 5120), (50304, 768)]
    mixed = [(tokens - decodes) // PREFILLS] * PREFILLS + [1] * decodes
    on_device = [
        Case(
            f"ragged-forward T={tokens} V={vocab} D={width}",
            "Ragged lookup with positions, under CUDA graphs",
            partial(build, mixed, vocab, width, positions, on_device=True),
            "graph",
        )
        for vocab, width in tables
    ]
    vocab, width = tables[0]
    decode = partial(build, [1] * decodes, vocab, width, positions, on_device=False)
    name = f"ragged-host T={decodes} V={vocab} D={width}"
    return [*on_device, Case(name, "Ragged lookup with positions, host time a call", decode, "host")]


def torch_ragged(ids: Tensor, sequences: Tensor, tokens_to_seq: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    """Less than tpembed does, since it ignores padding."""
    own = sequences[tokens_to_seq]
    position = torch.arange(len(ids), device=ids.device) - own[:, 0] + own[:, 2]
    return weight[ids] + positions[position.clamp(0, len(positions) - 1)]


def build(
    lengths: list[int], vocab: int, width: int, max_positions: int, device: torch.device, *, on_device: bool
) -> Workload:
    weight, positions = data.weights(vocab, width, device=device), data.weights(max_positions, width, device=device)
    id_sets = [data.skewed_ids(sum(lengths), vocab, device) for _ in range(ID_SETS)]
    seen = [int(torch.randint(max_positions, ())) if length == 1 else 0 for length in lengths]
    batch = tpembed.RaggedBatch.from_lengths(lengths, seen, device=device)

    def reference() -> dict[str, Tensor]:
        places = [before + index for length, before in zip(lengths, seen, strict=True) for index in range(length)]
        return {"output": weight[id_sets[0]].double() + positions[places].double()}

    def ours(out: Tensor | None = None) -> Step:
        module = tpembed.RaggedEmbedding(vocab, width, max_positions=max_positions, device="meta").requires_grad_(False)
        module.load_state_dict({"weight": weight, "position_weight": positions}, assign=True)
        return Step(lambda iteration: (module(id_sets[iteration % ID_SETS], batch, out),))

    def in_torch(function: Callable[..., Tensor]) -> Step:
        rest = (batch.seq_metadata, batch.tokens_to_seq, weight, positions)
        return Step(lambda iteration: (function(id_sets[iteration % ID_SETS], *rest),))

    def deepspeed(iteration: int) -> tuple[Tensor]:
        return (deepspeed_ragged.ragged_embed(id_sets[iteration % ID_SETS], batch, weight, positions),)

    output = weight.new_empty(sum(lengths), width)
    rivals: Rivals = {
        OURS: ours,
        "eager": partial(in_torch, torch_ragged),
        "compile": lambda: in_torch(compiled(torch_ragged)),
    }
    # DeepSpeed's host time here would be that of ctypes, and not of its own binding.
    if on_device:
        rivals |= {"DeepSpeed": lambda: Step(deepspeed), FLOOR: lambda: Step(lambda _iteration: (output.fill_(1),))}
    else:
        rivals[f"{OURS} (out=)"] = partial(ours, output)
    return Workload(reference, rivals, tolerance=2**-8)
