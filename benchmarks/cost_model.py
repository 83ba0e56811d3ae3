"""A model of one rank's compute, traffic and memory in a training step. docs/cost-model.md explains the formulas.

python -m benchmarks.cost_model    # rewrites that page's table
"""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.llama import LlamaShape
from benchmarks.report.markdown import between_markers, paragraph, table
from tpembed.ops.loss._sweep import SCRATCH_BYTES

PAGE = Path(__file__).parent.parent / "docs" / "cost-model.md"
LLAMA_3_8B = LlamaShape(vocab=128256, hidden=4096, intermediate=14336, layers=32, heads=32, kv_heads=8)
TOKENS, SEQUENCE = 8192, 4096
# tp, dp_shard and dp_replicate.
LAYOUTS = [(2, 1, 1), (4, 1, 1), (8, 1, 1), (2, 16, 1), (4, 8, 1), (8, 4, 1), (4, 16, 8), (8, 8, 8)]
GPUS_A_NODE = 8
# Assumed for each GPU, in FLOP/s and in bytes sent a second.
COMPUTE_RATE, NODE_RATE, NETWORK_RATE = 600e12, 350e9, 40e9
GIB = 2**30


@dataclass(frozen=True)
class RankCost:
    flops: float
    all_reduced_bytes: float
    tp_sent_bytes: float
    dp_sent_bytes: float
    state_bytes: float
    activation_bytes: float
    passing_bytes: float


def rank_cost(shape: LlamaShape, tokens: int, sequence: int, tp: int, shards: int = 1, replicas: int = 1) -> RankCost:
    hidden, layers, table_size = shape.hidden, shape.layers, shape.vocab * shape.hidden
    kv_width = hidden // shape.heads * shape.kv_heads
    layer_size = hidden * (2 * hidden + 2 * kv_width + 3 * shape.intermediate)
    own_weights = (layers * layer_size + 2 * table_size) / tp
    all_reduced = (4 * layers + 2) * 2 * tokens * hidden
    return RankCost(
        flops=6 * tokens * (layers * layer_size + table_size + layers * sequence * hidden) / tp,
        all_reduced_bytes=all_reduced,
        tp_sent_bytes=2 * all_reduced * (tp - 1) / tp,
        dp_sent_bytes=8 * own_weights * ((shards - 1) / shards + (replicas - 1) / (replicas * shards)),
        state_bytes=16 * own_weights / shards,
        activation_bytes=2 * tokens * layers * (4 * hidden + 2 * (hidden + kv_width + shape.intermediate) / tp),
        passing_bytes=(10 * table_size + 4 * layer_size) / tp + SCRATCH_BYTES["cuda"],
    )


def render() -> str:
    introduction = (
        f"Modelled for T = {TOKENS:,} and S = {SEQUENCE:,}, assuming that each GPU sustains {COMPUTE_RATE / 1e12:.0f} "
        f"TFLOP/s and sends {NODE_RATE / 1e9:.0f} GB/s inside a node and {NETWORK_RATE / 1e9:.0f} GB/s between nodes."
    )
    header = ["t", "s", "r", "Nodes", "Compute", "TP sent", "dp sent", "State", "Activations", "All memory"]
    return f"{paragraph(introduction)}\n\n{table(header, (_row(*layout) for layout in LAYOUTS))}"


def _row(tp: int, shards: int, replicas: int) -> list[str]:
    cost = rank_cost(LLAMA_3_8B, TOKENS, SEQUENCE, tp, shards, replicas)
    traffic = ((cost.tp_sent_bytes, NODE_RATE), (cost.dp_sent_bytes, NETWORK_RATE))
    memory = (cost.state_bytes, cost.activation_bytes, cost.state_bytes + cost.activation_bytes + cost.passing_bytes)
    return [
        *map(str, (tp, shards, replicas, -(-tp * shards * replicas // GPUS_A_NODE))),
        f"{cost.flops / 1e12:.0f} TFLOP, {cost.flops / COMPUTE_RATE * 1e3:.0f} ms",
        *(f"{sent / GIB:.1f} GiB, {sent / rate * 1e3:.0f} ms" if sent else "0" for sent, rate in traffic),
        *(f"{size / GIB:.1f} GiB" for size in memory),
    ]


if __name__ == "__main__":
    PAGE.write_text(between_markers(PAGE.read_text(encoding="utf-8"), render()), encoding="utf-8")
