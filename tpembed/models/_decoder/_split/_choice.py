"""Whether a call runs with sequence parallelism, and in how many parts. All TP ranks come to the same answer."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from tpembed.distributed._layout import Layout
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._votes import on_all_ranks
from tpembed.models._decoder._family import Family
from tpembed.models._decoder._layer import is_compiled, within_wrappers, wrappers_of
from tpembed.nn import SwiGLUExperts, SwiGLUMLP, VocabParallelEmbedding
from tpembed.nn._block import Block
from tpembed.nn._hooks import has_hooks, has_patched_forward
from tpembed.nn._linear import ShardedLinear
from tpembed.nn._mixins import unmixed
from tpembed.nn._projections import fuses_once_gathered
from tpembed.ops._dispatch import PLAIN_TYPES
from tpembed.ops.matmul import _fp8_casts

# Rough rates of an H100 in a node with NVLink: FLOPs, bytes through its memory, and bytes sent, each a second.
COMPUTE_RATE, MEMORY_RATE, LINK_RATE = 600e12, 2.8e12, 340e9
# A reduce-scatter and an all-gather take this much longer than one all-reduce: in seconds, and as a share of its time.
EXTRA_LATENCY, EXTRA_SHARE = 22e-6, 0.1
# A slow host's time for both passes through a layer in two parts. A device that needs less would wait for the host.
# Timing the host instead would let two runs of one script choose differently, and so end with other bits.
HOST_SECONDS = 8e-3
# The shares of that time which one part takes, a layer that is not split, and two parts that are replayed.
ONE_PART_SHARE, UNSPLIT_SHARE, REPLAYED_SHARE = 0.75, 0.5, 0.35
# The traffic that is hidden must take this many times as long as adding up the two parts' weight gradients.
LEAST_GAIN = 2.0
# With less traffic than this share of the compute, the matmuls lose more beside it than hiding it saves.
LEAST_TRAFFIC = 0.125


class Verdict(NamedTuple):
    """What holds on every rank."""

    splits: bool
    # Nothing sees the embedding's output, so it can stay a partial sum.
    owns_embedding: bool = False
    # Nothing sees the decoder's output, so its gradient can.
    owns_output: bool = False


class Splitting(NamedTuple):
    """A sharded decoder's setting. `always` splits every call's sequence, and takes the host to be fast enough."""

    layout: Layout
    always: bool
    # Those that must get their gradients in the same order, which depends on the number of parts.
    replicas: Ranks = Ranks()

    def parts(self, config: Any, tokens: int, is_replayed: bool) -> int:
        """In how many parts to run, or 0 for no sequence parallelism. It is the same for the same shape."""
        one, two, most = self.thresholds(config, is_replayed)
        return 0 if tokens > most else 2 if tokens >= two else int(tokens >= one)

    def thresholds(self, config: Any, is_replayed: bool) -> tuple[int, int, float]:
        """From how many tokens on a step in 16 bits is faster in one part, from how many in two, and up to how many."""
        size, hidden = self.layout.size, config.hidden_size
        head_dim = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
        attention = 2 * hidden * head_dim * (config.num_attention_heads + config.num_key_value_heads)
        mlp = 3 * hidden * (getattr(config, "moe_intermediate_size", None) or config.intermediate_size)
        counts = (getattr(config, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
        used, held = getattr(config, "num_experts_per_tok", None) or 1, next(filter(None, counts), 1)
        # A layer's seconds for each token: in four all-reduces, in three matmuls for each weight, and in the norms'
        # 18 reads and writes of the rows that other ranks own.
        others = 2 * hidden * (size - 1) / size
        traffic, norms = 4 * 2 * others / LINK_RATE, 18 * others / MEMORY_RATE
        compute = 6 * (attention + used * mlp) / size / COMPUTE_RATE
        adding = 3 * 2 * (attention + held * mlp) / size / MEMORY_RATE
        one = 4 * EXTRA_LATENCY / (norms - EXTRA_SHARE * traffic)
        two = max(LEAST_GAIN * adding / traffic, 2)
        if self.always:
            return 1, math.ceil(two), math.inf
        hiding_the_host = HOST_SECONDS / (compute + (1 + EXTRA_SHARE) * traffic)
        most = math.inf if traffic >= LEAST_TRAFFIC * compute else int(is_replayed * UNSPLIT_SHARE * hiding_the_host)
        if is_replayed:
            # Sharded layers are replayed only when they are split, and that saves more than the split costs.
            return 1, math.ceil(max(two, REPLAYED_SHARE * hiding_the_host)), most
        one, two = max(one, ONE_PART_SHARE * hiding_the_host), max(two, hiding_the_host)
        return math.ceil(min(one, two)), math.ceil(two), most

    def vote(self, own: Verdict) -> Verdict:
        """One rank's hook decides for all, since the collectives differ. The host waits for the device."""
        return Verdict(*on_all_ranks(own, self.layout))

    def among_replicas(self, parts: int, training: bool) -> int:
        """The fewest parts that a replica has chosen. ZeRO averages gradients in the order in which they arrive."""
        if not (self.replicas.groups and torch.is_grad_enabled()) or self.replicas.capturing():
            return parts
        if not training:
            # Replicas may evaluate different numbers of batches, so they cannot ask each other.
            return 0
        fewest = torch.full((1,), parts, device=self.replicas.device)
        for group in self.replicas.groups:
            dist.all_reduce(fewest, dist.ReduceOp.MIN, group)
        return int(fewest)


def owns_embedding(decoder: Any, layout: Layout) -> bool:
    embedding = decoder.embed_tokens
    if not isinstance(embedding, VocabParallelEmbedding) or has_hooks(embedding) or has_patched_forward(embedding):
        return False
    is_usual = not (embedding.dedupe or embedding.fuse_grad_accumulation or is_compiled(embedding))
    return is_usual and embedding._layout == layout


def obstacle(decoder: Any, family: Family, layout: Layout) -> str | None:
    """What keeps a decoder that is fused from splitting the sequence."""
    plan = family.plan
    if type(decoder.norm.weight) not in PLAIN_TYPES:
        return "the last norm's weight is sharded"
    for index, outer in enumerate(decoder.layers):
        if is_compiled(outer):
            return f"layer {index} is compiled"
        layer, is_sharded = within_wrappers(outer), is_gathered_by_fsdp(outer)
        modules = layer._modules
        if not (is_sharded or all(type(modules[name].weight) in PLAIN_TYPES for name in family.layer_norms)):
            return f"a norm's weight in layer {index} is sharded"
        attention, mlp = modules[plan.attention], modules[plan.mlp]
        if not _is_bare(attention, layout) or not attention._fuses:
            return f"{plan.attention} in layer {index} is replicated, wrapped or compiled"
        projections = [attention._modules[name] for name in (*family.projections, family.output)]
        if not fuses_once_gathered(projections, is_sharded):
            return f"the projections of {plan.attention} in layer {index} run as modules"
        if isinstance(mlp, SwiGLUMLP) or not plan.has_experts:
            found = _obstacle_in_mlp(mlp, layout, is_sharded)
        else:
            found = _obstacle_in_mixture(mlp, plan.routers, layout)
        if found:
            return f"{plan.mlp} in layer {index} {found}"
        if (attention._fp8 or getattr(mlp, "fp8", False)) and not _fp8_casts.is_aligned(projections[-1].out_features):
            return "fp8 has to pad the hidden size"
    return None


def is_gathered_by_fsdp(layer: nn.Module) -> bool:
    """Whether the layer has its parameters only during its own call."""
    return any(isinstance(each, FSDPModule) for each in wrappers_of(layer))


def _is_bare(block: Any, layout: Layout) -> bool:
    """Whether the layer may use the block's parameters without calling it."""
    is_ours = isinstance(block, Block) and block._layout == layout
    return is_ours and block._compiled_call_impl is None and not isinstance(block, FSDPModule)


def _obstacle_in_mlp(mlp: Any, layout: Layout, is_sharded: bool) -> str | None:
    if not (isinstance(mlp, SwiGLUMLP) and _is_bare(mlp, layout)):
        return "is wrapped or compiled"
    fuses = fuses_once_gathered([mlp._modules[name] for name in mlp._names], is_sharded, joins=False)
    return None if fuses else "has projections that run as modules"


def _obstacle_in_mixture(block: Any, routers: tuple[str, ...], layout: Layout) -> str | None:
    """The block's own code will see a part of the tokens, and only this rank's term of its experts' outputs."""
    if _is_seen(block) or block._parameters or (block.training and getattr(block, "jitter_noise", 0)):
        return "has a hook, noise or code of its own"
    for name, child in block._modules.items():
        if _is_seen(child):
            return f"has a hook on {name}, or that has been changed"
        if unmixed(type(child)) is SwiGLUExperts:
            fits = child._layout == layout
        elif unmixed(type(child)) is SwiGLUMLP:
            projections: list[Any] = [child._modules[each] for each in child._names]
            fits = _is_bare(child, layout) and not child._change()
            # A bias after the sum would be added on every rank.
            fits = (
                fits and all(isinstance(each, ShardedLinear) for each in projections) and projections[-1].bias is None
            )
        else:
            fits = name in routers and not child._modules
        if not fits:
            return f"has a {name} that tpembed cannot split"
    return None


def _is_seen(module: nn.Module) -> bool:
    if has_hooks(module) or "forward" in vars(module) or is_compiled(module) or isinstance(module, FSDPModule):
        return True
    return unmixed(type(module)) is not nn.Linear and has_patched_forward(module)
