"""Every pair of features, in short training runs beside unmodified transformers and PEFT in one process."""

import math
from itertools import combinations, product

import pytest
import torch

from support.feature_runs import (
    CLIP,
    DTYPES,
    STEPS,
    Features,
    Run,
    base_model,
    set_up,
    sharded_steps,
    stock_run,
    with_adapter,
)
from tpembed import checkpoint
from tpembed.testing import run_ranks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VALUES = Features(
    # Dense, with experts, and two for images: tpembed runs LLaVA's decoder, and Qwen3-VL runs its own.
    model=["qwen3", "qwen2_moe", "llava", "qwen3_vl"],
    tp=[1, 2, 3, 4],
    # Two replicas: FSDP2 over dp_shard or dp_replicate, or one of DeepSpeed's stages.
    replicas=["none", "sharded", "whole", "zero1", "zero2"],
    sequence_parallel=[False, True],
    batch=["plain", "padded", "packed"],
    # On the decoder's projections after sharding, or on all linear layers and experts before it.
    lora=["none", "layers", "all"],
    precision=["fp32", "bf16", "autocast", "fp16", "fp8"],
    checkpointing=["none", "plain", "reentrant"],
    micro_batches=[1, 2],
    resumes=[False, True],
)
# Rows that equal dense. After a change to the values, the first test lists the pairs that need further rows.
QUICK = [
    Features("qwen3", 2, "sharded", True, "padded", "layers", "bf16", "reentrant", 2, True),
    Features("qwen2_moe", 2, "zero2", True, "packed", "none", "fp32", "plain", 2, True),
    Features("llava", 2, "whole", True, "packed", "all", "fp16", "none", 2, False),
    Features("qwen3_vl", 2, "zero1", False, "padded", "all", "bf16", "plain", 1, True),
    Features("qwen2_moe", 4, "none", True, "plain", "layers", "autocast", "reentrant", 1, False),
    Features("qwen3", 2, "none", True, "packed", "all", "fp8", "plain", 2, False),
    Features("qwen3_vl", 1, "sharded", False, "plain", "none", "fp32", "none", 2, True),
    Features("llava", 2, "zero2", True, "plain", "layers", "fp32", "reentrant", 1, False),
]
SLOW = [
    Features("qwen3", 1, "none", False, "padded", "all", "fp32", "plain", 2, True),
    Features("qwen3", 1, "whole", False, "plain", "none", "fp32", "none", 2, True),
    Features("qwen3", 1, "zero1", True, "plain", "layers", "fp16", "reentrant", 2, False),
    Features("qwen3", 1, "zero2", False, "padded", "all", "bf16", "none", 2, False),
    Features("qwen3", 2, "sharded", False, "packed", "layers", "autocast", "none", 1, True),
    Features("qwen3", 3, "none", True, "padded", "layers", "fp16", "reentrant", 2, True),
    Features("qwen3", 4, "none", False, "padded", "none", "fp16", "none", 1, True),
    Features("qwen2_moe", 1, "sharded", True, "padded", "layers", "fp16", "reentrant", 1, False),
    Features("qwen2_moe", 1, "zero2", False, "padded", "all", "fp8", "none", 1, True),
    Features("qwen2_moe", 2, "sharded", True, "padded", "none", "fp32", "reentrant", 2, False),
    Features("qwen2_moe", 2, "whole", True, "padded", "all", "bf16", "plain", 1, False),
    Features("qwen2_moe", 2, "zero1", True, "plain", "all", "fp32", "none", 2, True),
    Features("qwen2_moe", 3, "none", False, "packed", "none", "fp32", "none", 1, False),
    Features("qwen2_moe", 3, "none", False, "plain", "none", "bf16", "none", 2, False),
    Features("qwen2_moe", 3, "none", True, "plain", "none", "fp8", "reentrant", 2, True),
    Features("llava", 1, "whole", False, "padded", "none", "autocast", "plain", 2, True),
    Features("llava", 2, "sharded", True, "plain", "all", "fp8", "plain", 1, True),
    Features("llava", 2, "zero1", True, "packed", "none", "fp8", "plain", 2, True),
    Features("llava", 3, "none", True, "padded", "layers", "fp32", "plain", 1, True),
    Features("llava", 4, "none", False, "packed", "all", "bf16", "plain", 2, False),
    Features("qwen3_vl", 1, "whole", False, "packed", "layers", "fp8", "reentrant", 1, False),
    Features("qwen3_vl", 2, "zero2", False, "plain", "all", "fp16", "plain", 1, True),
    Features("qwen3_vl", 3, "none", False, "packed", "all", "autocast", "reentrant", 1, False),
    Features("qwen3_vl", 4, "none", False, "plain", "none", "fp8", "plain", 1, True),
    Features("qwen3_vl", 4, "none", False, "packed", "all", "fp32", "reentrant", 1, False),
    # On six and eight ranks.
    Features("qwen3", 3, "sharded", True, "packed", "none", "bf16", "plain", 2, True),
    Features("qwen3", 3, "whole", True, "plain", "layers", "fp32", "none", 1, False),
    Features("llava", 3, "zero1", False, "padded", "none", "fp32", "none", 2, False),
    Features("qwen3", 3, "zero2", True, "padded", "none", "fp32", "reentrant", 1, True),
    Features("qwen2_moe", 4, "sharded", True, "packed", "none", "fp32", "none", 2, False),
    Features("qwen3_vl", 4, "whole", False, "padded", "all", "bf16", "none", 1, False),
    Features("qwen3", 4, "zero1", True, "plain", "none", "fp32", "plain", 2, True),
    Features("qwen3", 4, "zero2", True, "packed", "layers", "bf16", "none", 2, False),
]
# The pair that is refused, a row that has it, and the error. Such a row covers no other pair.
REFUSED = [
    (
        (("model", "qwen3_vl"), ("sequence_parallel", True)),
        Features("qwen3_vl", 2, "none", True, "plain", "none", "fp32", "none", 1, False),
        "sequence_parallel=True needs a fused decoder .* this model's own code runs its layers",
    ),
    *(
        (
            (("replicas", stage), ("precision", "autocast")),
            Features("qwen3", 2, stage, False, "plain", "none", "autocast", "none", 1, False),
            "torch_autocast",
        )
        for stage in ("zero1", "zero2")
    ),
]
# Relative to the fp32 run's loss, gradient norm and update. An update may also have thrice transformers' own error in
# that dtype. transformers has no fp8, whose gradients keep three bits; a term that is lost or doubled is still larger.
TOLERANCES = {
    "fp32": (1e-5, 1e-5, 1e-4),
    "fp16": (2**-12, 2**-9, 2**-9),
    "bf16": (2**-9, 2**-6, 2**-6),
    "autocast": (2**-9, 2**-6, 2**-6),
    "fp8": (0.01, 0.1, 0.3),
}


def layout_of(row):
    """The TP size and the number of replicas."""
    return row.tp, 1 if row.replicas == "none" else 2


def pairs_in(row):
    return set(combinations(row._asdict().items(), 2))


def splits(row, tp):
    """Whether the sequence is split, by the manual. Otherwise the layers take it whole, with the same results."""
    keeps_padding = row.batch == "padded" and row.model != "qwen3"
    adapts_experts = row.lora == "all" and row.model == "qwen2_moe"
    return row.sequence_parallel and tp > 1 and not keeps_padding and not adapts_experts


def proved_by(row):
    """Sequence parallelism that takes no effect proves nothing about its other pairs."""
    if splits(row, row.tp) or not row.sequence_parallel:
        return pairs_in(row)
    return {pair for pair in pairs_in(row) if ("sequence_parallel", True) not in pair or ("tp", 1) in pair}


def test_the_rows_cover_every_pair():
    choices = [[(name, value) for value in values] for name, values in VALUES._asdict().items()]
    wanted = {pair for first, second in combinations(choices, 2) for pair in product(first, second)}
    proved = set().union(*map(proved_by, QUICK + SLOW))
    refused = {pair for pair, _, _ in REFUSED}
    assert proved == wanted - refused
    assert all(pair in pairs_in(row) for pair, row, _ in REFUSED)


def stages_of(row):
    """Layouts and their steps. A run that resumes goes to another layout and back, so its own both saves and loads."""
    own = layout_of(row)
    if not row.resumes:
        return [(own, range(STEPS))]
    other = {(2, 1): (4, 1), (4, 1): (3, 1), (1, 2): (2, 2), (2, 2): (4, 1)}.get(own, (2, 1))
    return [(own, [0]), (other, [1]), (own, range(2, STEPS))]


def trained(row, folder):
    figures = []
    for (tp, replicas), steps in stages_of(row):
        first, *others = run_ranks(sharded_steps, tp * replicas, args=[row, tp, replicas, steps, folder])
        assert all(each == first for each in others)
        figures += first
    losses, norms, were_split = zip(*figures, strict=True)
    assert list(were_split) == [splits(row, tp) for (tp, _), steps in stages_of(row) for _ in steps]
    model = with_adapter(base_model(row), row)
    checkpoint.load(folder, model)
    return Run(losses, norms, model.state_dict())


def name_of(row):
    flags = ["sp"] * row.sequence_parallel + ["accumulates"] * (row.micro_batches > 1) + ["resumes"] * row.resumes
    named = [f"lora_{row.lora}"] * (row.lora != "none") + [f"gc_{row.checkpointing}"] * (row.checkpointing != "none")
    return "-".join([row.model, f"tp{row.tp}", row.replicas, row.batch, row.precision, *named, *flags])


def needs_packages_for(row):
    for package, is_needed in {"deepspeed": row.uses_deepspeed, "peft": row.lora != "none"}.items():
        if is_needed:
            pytest.importorskip(package)


@pytest.mark.ranks
@pytest.mark.parametrize("row", QUICK + [pytest.param(row, marks=pytest.mark.slow) for row in SLOW], ids=name_of)
def test_equals_dense(row, tmp_path):
    needs_packages_for(row)
    if row.precision == "fp8" and DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    ours, exact = trained(row, tmp_path / "checkpoint"), stock_run(row, DEVICE, torch.float32)
    stock = exact if row.precision == "fp32" else stock_run(row, DEVICE, DTYPES[row.precision])
    of_loss, of_norm, of_update = TOLERANCES[row.precision]
    assert min(exact.norms) > CLIP
    assert list(ours.losses) == pytest.approx(exact.losses, rel=of_loss)
    assert list(ours.norms) == pytest.approx(exact.norms, rel=of_norm)
    # Tensor by tensor, since a wrong norm or adapter would vanish in the whole model's update.
    for name, start in with_adapter(base_model(row), row).state_dict().items():
        error, stock_error, update = (
            (each - exact.weights[name]).norm() for each in (ours.weights[name], stock.weights[name], start)
        )
        assert error <= 3 * stock_error + of_update * update + torch.finfo().eps * start.norm(), name


def refuses(row, message):
    with pytest.raises(NotImplementedError, match=message):
        set_up(row, *layout_of(row))


@pytest.mark.ranks
@pytest.mark.parametrize(("row", "message"), [pytest.param(*each[1:], id=name_of(each[1])) for each in REFUSED])
def test_is_refused_by_name(row, message):
    needs_packages_for(row)
    run_ranks(refuses, math.prod(layout_of(row)), args=[row, message])
