"""A model of one rank's compute, traffic and memory in a training step. docs/cost-model.md explains the formulas.

python -m benchmarks.cost_model    # rewrites that page's table
"""

from dataclasses import dataclass
from pathlib import Path

from benchmarks import link
from benchmarks.llama import LLAMA_3_8B, LlamaShape
from benchmarks.report.markdown import between_markers, paragraph, table
from tpembed.ops.loss._sweep import SCRATCH_BYTES

PAGE = Path(__file__).parent.parent / "docs" / "cost-model.md"
TOKENS, SEQUENCE = 8192, 4096
# tp, dp_shard and dp_replicate.
LAYOUTS = [(2, 1, 1), (4, 1, 1), (8, 1, 1), (2, 16, 1), (4, 8, 1), (8, 4, 1), (4, 16, 8), (8, 8, 8)]
GPUS_A_NODE = 8
# Assumed for each GPU, in FLOP/s and in bytes sent a second between nodes.
COMPUTE_RATE, NETWORK_RATE = 600e12, 40e9
PARTS = 2
GIB = 2**30


@dataclass(frozen=True)
class RankCost:
    flops: float
    # The ranks' sums, each of which is an all-reduce, or a reduce-scatter and an all-gather.
    summed_bytes: float
    tp_sent_bytes: float
    tp_seconds: float
    dp_sent_bytes: float
    state_bytes: float
    activation_bytes: float
    passing_bytes: float


def rank_cost(shape: LlamaShape, tokens: int, sequence: int, tp: int, shards: int = 1, replicas: int = 1) -> RankCost:
    hidden, layers, table_size = shape.hidden, shape.layers, shape.vocab * shape.hidden
    kv_width = hidden // shape.heads * shape.kv_heads
    layer_size = hidden * (2 * hidden + 2 * kv_width + 3 * shape.intermediate)
    own_weights = (layers * layer_size + 2 * table_size) / tp
    sums, size = 4 * layers + 2, 2 * tokens * hidden
    return RankCost(
        flops=6 * tokens * (layers * layer_size + table_size + layers * sequence * hidden) / tp,
        summed_bytes=sums * size,
        tp_sent_bytes=2 * sums * size * (tp - 1) / tp,
        tp_seconds=2 * PARTS * sums * link.one_pass_ns(size // PARTS, tp) / 1e9,
        dp_sent_bytes=8 * own_weights * ((shards - 1) / shards + (replicas - 1) / (replicas * shards)),
        state_bytes=16 * own_weights / shards,
        activation_bytes=2 * tokens * layers * (2 * hidden + 2 * (2 * hidden + kv_width + shape.intermediate) / tp),
        passing_bytes=(10 * table_size + 4 * layer_size) / tp + SCRATCH_BYTES["cuda"],
    )


def render() -> str:
    introduction = (
        f"Modelled for T = {TOKENS:,} and S = {SEQUENCE:,}, assuming that each GPU sustains {COMPUTE_RATE / 1e12:.0f} "
        f"TFLOP/s, that a TP collective takes {link.ONE_PASS.latency_ns / 1e3:.0f} µs plus its bytes at "
        f"{link.ONE_PASS.bandwidth} GB/s, and that a GPU sends {NETWORK_RATE / 1e9:.0f} GB/s between nodes."
    )
    header = [
        "t",
        "s",
        "r",
        "Nodes",
        "Compute",
        "TP sent",
        "TP exposed",
        "dp sent",
        "State",
        "Activations",
        "All memory",
    ]
    return f"{paragraph(introduction)}\n\n{table(header, (_row(*layout) for layout in LAYOUTS))}"


def _row(tp: int, shards: int, replicas: int) -> list[str]:
    cost = rank_cost(LLAMA_3_8B, TOKENS, SEQUENCE, tp, shards, replicas)
    compute, dp_sent = cost.flops / COMPUTE_RATE, cost.dp_sent_bytes
    # Each pass has half of the traffic, and the forward pass a third of the compute.
    exposed = sum(max(cost.tp_seconds / 2 - compute * share, 0) for share in (1 / 3, 2 / 3))
    memory = (cost.state_bytes, cost.activation_bytes, cost.state_bytes + cost.activation_bytes + cost.passing_bytes)
    return [
        *map(str, (tp, shards, replicas, -(-tp * shards * replicas // GPUS_A_NODE))),
        f"{cost.flops / 1e12:.0f} TFLOP, {compute * 1e3:.0f} ms",
        f"{cost.tp_sent_bytes / GIB:.1f} GiB, {cost.tp_seconds * 1e3:.0f} ms",
        f"{exposed * 1e3:.0f} ms",
        f"{dp_sent / GIB:.1f} GiB, {dp_sent / NETWORK_RATE * 1e3:.0f} ms" if dp_sent else "0",
        *(f"{size / GIB:.1f} GiB" for size in memory),
    ]


if __name__ == "__main__":
    PAGE.write_text(between_markers(PAGE.read_text(encoding="utf-8"), render()), encoding="utf-8")
