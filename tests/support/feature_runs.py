"""A short training run with any mix of features, and the same run by unmodified transformers and PEFT."""

import copy
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from torch import nn

import tpembed
from support import assert_equal_across_ranks, from_every_rank
from support.all_types import tiny_model_of
from support.overlap import overlapping, traffic
from support.tiny_models import VOCAB
from tpembed import checkpoint

# With so large an eps an update follows the gradient's size, so a wrong scale in one tensor shows.
ADAM = {"lr": 0.2, "eps": 0.1, "weight_decay": 0.0}
CLIP, LOSS_SCALE = 0.25, 2**8
STEPS, SAMPLES, LENGTH = 3, 8, 13
DTYPES = {"fp32": torch.float32, "fp16": torch.float16} | dict.fromkeys(["bf16", "autocast", "fp8"], torch.bfloat16)
_TARGETS = {
    # Neither the experts nor the vision tower.
    "layers": {"target_modules": r"(?!.*vis).*\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj"},
    "all": {"target_modules": "all-linear"},
}


class Features(NamedTuple):
    model: str
    tp: int
    replicas: str
    sequence_parallel: bool
    batch: str
    lora: str
    precision: str
    checkpointing: str
    micro_batches: int
    resumes: bool

    @property
    def uses_deepspeed(self):
        return self.replicas.startswith("zero")


class Run(NamedTuple):
    losses: list
    norms: list
    weights: dict


def base_model(features):
    torch.manual_seed(0)
    model = tiny_model_of(features.model).train()
    if features.checkpointing != "none":
        model.gradient_checkpointing_enable({"use_reentrant": features.checkpointing == "reentrant"})
    if features.precision != "fp32":
        # Rounding would otherwise send a token to another expert, which changes far more than rounding does.
        for module in model.modules():
            if hasattr(module, "top_k"):
                module.top_k = 4
    # DeepSpeed makes its fp32 weights from the 16-bit ones.
    return rounded(model, DTYPES[features.precision]).float()


def rounded(model, dtype):
    """Unlike `to`, this leaves RoPE's frequencies in fp32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def with_adapter(model, features):
    if features.lora == "none":
        return model
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **_TARGETS[features.lora]))
    torch.manual_seed(1)
    with torch.no_grad():
        for _, parameter in sorted(model.named_parameters()):
            if parameter.requires_grad:
                parameter.copy_((0.1 * torch.randn(parameter.shape)).bfloat16())
    return model


def inputs_for(features, config, step, samples, device):
    """These samples of a step's batch. Each counts another number of tokens."""
    parts = [_sample(features.batch, config, step * SAMPLES + int(index)) for index in samples]
    inputs = {name: torch.cat([each[name] for each in parts]).to(device) for name in parts[0]}
    return inputs | {"use_cache": False} if features.batch == "packed" else inputs


def _sample(form, config, seed):
    generator = torch.Generator().manual_seed(seed)
    ids, places = torch.randint(VOCAB - 1, (1, LENGTH), generator=generator), torch.arange(LENGTH)[None]
    ignored, sample, start = torch.rand(ids.shape, generator=generator) < 0.2, {}, 0
    if form == "padded":
        start, end = [(0, 9), (2, LENGTH), (0, LENGTH), (0, 7), (4, LENGTH)][seed % 5]
        sample["attention_mask"] = ((places >= start) & (places < end)).long()
        ignored |= (places <= start) | (places >= end)
    elif form == "packed":
        second = 6 + seed % 5
        sample["position_ids"] = torch.where(places < second, places, places - second)
        ignored |= places == second
    if vision := getattr(config, "vision_config", None):
        has_grid = hasattr(vision, "spatial_merge_size")
        is_image = (places > start) & (places <= start + (1 if has_grid else 4))
        ids, ignored = ids.masked_fill(is_image, config.image_token_id), ignored | is_image
        if has_grid:
            shape = (4, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2)
            sample |= {"image_grid_thw": torch.tensor([[1, 2, 2]]), "mm_token_type_ids": is_image.int()}
        else:
            shape = (1, 3, vision.image_size, vision.image_size)
        sample["pixel_values"] = torch.randn(shape, generator=generator)
    return sample | {"input_ids": ids, "labels": ids.masked_fill(ignored, -100)}


def _autocasts(features):
    """DeepSpeed casts the weights for fp16. Without it, the manual's way to fp16 is autocast."""
    return features.precision == "autocast" or (features.precision == "fp16" and not features.uses_deepspeed)


def _without_tf32():
    """cuDNN would round the vision tower's fp32 convolution to TF32, for some batch sizes."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


@_without_tf32()
def stock_run(features, device, dtype):
    """One process takes each whole batch at once. It keeps fp32 weights, and computes in `dtype`."""
    model = with_adapter(base_model(features), features).to(device)
    optimizer, losses, norms = torch.optim.AdamW(model.parameters(), **ADAM), [], []
    autocasts = _autocasts(features) and dtype != torch.float32
    for step in range(STEPS):
        working = rounded(copy.deepcopy(model), torch.float32 if autocasts else dtype)
        with torch.autocast(device, dtype) if autocasts else nullcontext():
            loss = working(**inputs_for(features, model.config, step, range(SAMPLES), device)).loss
        (loss * LOSS_SCALE).backward()
        for kept, used in zip(model.parameters(), working.parameters(), strict=True):
            kept.grad = None if used.grad is None else used.grad.float() / LOSS_SCALE
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
    return Run(losses, norms, model.cpu().state_dict())


class _PlainLoop:
    def __init__(self, model, mesh, features):
        self.device, self.dtype = mesh.device_type, DTYPES[features.precision]
        self.autocasts = _autocasts(features)
        casts = not self.autocasts and self.dtype != torch.float32
        self.model = tpembed.data_parallel(model, mesh, param_dtype=self.dtype if casts else None)
        # The fused step reads raw memory, so it also notices a gradient that is laid out unlike its weight.
        self.optimizer = torch.optim.AdamW(tpembed.param_groups(self.model), **ADAM, fused=True)
        self.scaler = tpembed.GradScaler(self.device, init_scale=LOSS_SCALE, enabled=features.precision == "fp16")

    def accumulate(self, inputs, is_last):
        with nullcontext() if is_last else tpembed.no_sync(self.model):
            with torch.autocast(self.device, self.dtype) if self.autocasts else nullcontext():
                loss = self.model(**inputs).loss
            self.scaler.scale(loss).backward()
        return loss.detach()

    def finish_step(self):
        self.scaler.unscale_(self.optimizer)
        norm = tpembed.clip_grad_norm_(self.model.parameters(), CLIP)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return float(norm)


class _DeepSpeedLoop:
    def __init__(self, model, mesh, features):
        from support.deepspeed_runs import allow_fp16, initialize, zero_config

        precision = {
            "fp32": {},
            "fp16": {"fp16": {"enabled": True, "loss_scale": LOSS_SCALE}},
            "autocast": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
        }.get(features.precision, {"bf16": {"enabled": True}})
        config = zero_config(
            int(features.replicas[-1]),
            gradient_accumulation_steps=features.micro_batches,
            gradient_clipping=CLIP,
            optimizer={"type": "AdamW", "params": {**ADAM, "torch_adam": True}},
            **precision,
        )
        with pytest.MonkeyPatch.context() as patch:
            allow_fp16(patch)
            self.model, self.optimizer, *_ = initialize(model=model, mesh=mesh, config=config)

    def accumulate(self, inputs, is_last):
        loss = self.model(**inputs).loss
        self.model.backward(loss, scale_wrt_gas=False)
        self.model.step()
        return loss.detach()

    def finish_step(self):
        return float(self.model.get_global_grad_norm())


def set_up(features, tp, replicas):
    """In a rank: the mesh, the model's config and the training loop."""
    mesh = tpembed.init_mesh(tp=tp, dp_shard=replicas if features.replicas == "sharded" else 1)
    options = {"sequence_parallel": features.sequence_parallel, "fp8": features.precision == "fp8"}
    model = base_model(features)
    # Both orders are documented.
    if features.lora == "all":
        model = tpembed.parallelize(with_adapter(model, features), mesh, **options)
    else:
        model = with_adapter(tpembed.parallelize(model, mesh, **options), features)
    return mesh, model.config, (_DeepSpeedLoop if features.uses_deepspeed else _PlainLoop)(model, mesh, features)


@_without_tf32()
def sharded_steps(features, tp, replicas, steps, folder):
    """In a rank: continue the run in `folder`. Returns losses, norms, and whether each step split the sequence."""
    mesh, config, loop = set_up(features, tp, replicas)
    if steps[0]:
        checkpoint.load(folder, loop.model, loop.optimizer)
    own = torch.arange(SAMPLES).chunk(replicas)[tpembed.data_rank(mesh)[0]]
    figures = []
    for step in steps:
        batches = [
            inputs_for(features, config, step, each, mesh.device_type) for each in own.chunk(features.micro_batches)
        ]
        divisor = {"num_items_in_batch": tpembed.token_divisor([each["labels"] for each in batches], mesh)}
        with overlapping(), traffic() as collectives:
            loss = sum(loop.accumulate(each | divisor, each is batches[-1]) for each in batches)
        assert_equal_across_ranks(loss, mesh["tp"].get_group())
        figures.append((torch.stack(from_every_rank(loss)).mean().item(), loop.finish_step(), bool(collectives)))
    # Saving also raises if the ranks' copies of a weight or of a moment differ.
    checkpoint.save(folder, loop.model, loop.optimizer, trainable_only=features.lora == "layers")
    return figures
