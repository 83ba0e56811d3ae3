"""The families with fused layers, batches for them, and changes that the fused way must not run past."""

import copy
from functools import partial, wraps
from unittest import mock

import torch
from torch import nn

import tpembed
from support.tiny_models import VOCAB, tiny_model, transformers
from support.training_oracle import gradients

close = partial(torch.testing.assert_close, rtol=2e-4, atol=3e-5)
LENGTH = 40
_WINDOWS = {"sliding_window": 5, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0], "rope_theta": 50.0}
_EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_EXPERTS["intermediate_size"] = 48
VARIANTS = {
    "llama": ("llama", {"attention_bias": True, "rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "qwen2": ("qwen2", {**_WINDOWS, "num_attention_heads": 6, "num_key_value_heads": 3}),
    "qwen3": ("qwen3", {**_WINDOWS, "num_attention_heads": 3, "num_key_value_heads": 1}),
    "smollm3": ("smollm3", {**_WINDOWS, "no_rope_layers": [1, 0]}),
    "granite": ("granite", {"attention_multiplier": 0.7}),
    "olmo2": ("olmo2", {}),
    "gemma2": ("gemma2", {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
    "gemma3": ("gemma3_text", {"sliding_window": 6}),
    "olmo3": ("olmo3", _WINDOWS),
    "gemma": ("gemma", {}),
    "ministral": ("ministral", _WINDOWS),
    "mixtral": ("mixtral", {"sliding_window": 7, **_EXPERTS}),
    "qwen2_moe": ("qwen2_moe", {**_WINDOWS, **_EXPERTS, "shared_expert_intermediate_size": 8}),
    "qwen3_moe": ("qwen3_moe", {**_EXPERTS, "mlp_only_layers": [0]}),
    "glm4_moe": ("glm4_moe", {**_EXPERTS, "n_routed_experts": 4}),
    "granitemoe": ("granitemoe", {**_EXPERTS, "residual_multiplier": 0.4, "logits_scaling": 0.3}),
    # Only the padding lies past the length at which RoPE changes.
    "phi3": (
        "phi3",
        {"rope_parameters": {**_LONG_ROPE, "partial_rotary_factor": 0.5}, "original_max_position_embeddings": 36},
    ),
}


def pair(variant, device="cpu", mesh=None, changes=None, **options):
    family, settings = VARIANTS[variant]
    dense = tiny_model(family, **copy.deepcopy(settings) | (changes or {})).to(device)
    return tpembed.parallelize(copy.deepcopy(dense), mesh, **options), dense


def batches(device):
    """Each with the number of tokens that a fused layer should get."""
    ids, places = torch.randint(VOCAB, (3, LENGTH), device=device), torch.arange(LENGTH, device=device)
    lengths = torch.tensor([[33], [0], [9]], device=device)

    def padded(mask, ignored=False):
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask | ignored, -100)}

    plain, left = {"input_ids": ids, "labels": ids}, places >= LENGTH - lengths
    positions = torch.stack((places % 17, places, places % 3))
    return {
        "plain": (plain, 120),
        "packed": (plain | {"position_ids": positions, "use_cache": False}, 120),
        "positions beside a cache": (plain | {"position_ids": positions}, 120),
        "right": (padded(places < lengths) | {"token_type_ids": ids % 2}, 64),
        "a little on the right": (padded(places < LENGTH - lengths // 9), 120),
        "left": (padded(left, places < LENGTH - 7) | {"position_ids": (left.cumsum(1) - 1).clamp(min=0)}, 64),
        "labels on the padding": (padded(places < lengths + 1) | {"labels": ids}, 120),
    }


def results(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss, gradients(model)


def recorded(path):
    def change(model, seen, undo):
        model.get_submodule(path).register_forward_hook(lambda _, args, out: seen.append(out[0].square().mean()))

    return change


def patched(name, owner=lambda model: transformers.models.qwen3.modeling_qwen3):
    """The patch adds the first head, or else the first token, to the loss."""

    def change(model, seen, undo):
        stock = getattr(owner(model), name)

        @wraps(stock)
        def patch(*args, **kwargs):
            out = stock(*args, **kwargs)
            first = out[0] if isinstance(out, tuple | dict) else out
            # Whole rows get no mask.
            seen.append(0 if first is None else first[:, 0].float().square().mean())
            return out

        undo(mock.patch.object(owner(model), name, patch))

    return change


def registered(model, seen, undo):
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    stock = functions["sdpa"]
    undo(mock.patch.dict(functions._local_mapping, sdpa=lambda m, q, *a, **k: stock(m, q.flip(1), *a, **k)))


def subclassed(path):
    def change(model, seen, undo):
        module = model.get_submodule(path)

        class Rolled(type(module)):
            def forward(self, hidden_states, *args, **kwargs):
                return super().forward(hidden_states.roll(1, 1), *args, **kwargs)

        module.__class__ = Rolled

    return change


def other_mlp_formula(owner):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)).softmax(-1) * self.up_proj(x))

    return lambda model, seen, undo: undo(mock.patch.object(owner(model), "forward", forward))


def other_sdpa(model, seen, undo):
    stock = nn.functional.scaled_dot_product_attention

    def sharper(query, key, value, **kwargs):
        return stock(2 * query, key, value, **kwargs)

    undo(mock.patch.object(nn.functional, "scaled_dot_product_attention", sharper))


def other_function_in_one_layer(model, seen, undo):
    functions, attention = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, model.model.layers[1].self_attn
    stock = functions["sdpa"]
    undo(mock.patch.dict(functions._local_mapping, sdpa_sharper=lambda m, q, *a, **k: stock(m, 2 * q, *a, **k)))
    attention.config = copy.copy(attention.config)
    attention.config._attn_implementation_internal = "sdpa_sharper"


def other_norm(model, seen, undo):
    model.model.layers[0].post_attention_layernorm = nn.LayerNorm(32, device=model.device)


def other_epsilon(model, seen, undo):
    model.model.layers[0].self_attn.k_norm.variance_epsilon = model.model.norm.variance_epsilon = 0.5


def frozen(model, seen, undo):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in ("k_", "embed", "input_layernorm")))


def fewer_layers(model, seen, undo):
    model.model.layers = model.model.layers[1:]


def checkpointed(reentrant):
    return lambda model, *_: model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def stock_class(name):
    return lambda model: getattr(transformers.models.qwen3.modeling_qwen3, name)


CHANGES = [
    *map(recorded, ("model", "model.norm", "model.embed_tokens", "model.rotary_emb", "model.layers.0")),
    *(recorded(f"model.layers.1.{name}") for name in ("input_layernorm", "self_attn", "self_attn.q_norm", "mlp")),
    *map(patched, ("apply_rotary_pos_emb", "rotate_half", "create_causal_mask")),
    *(patched("forward", stock_class(name)) for name in ("Qwen3RMSNorm", "Qwen3DecoderLayer", "Qwen3Attention")),
    *(patched("forward", lambda model: model.model.layers[0]), registered, other_norm, other_epsilon, frozen),
    *(fewer_layers, checkpointed(False), checkpointed(True), other_sdpa, other_function_in_one_layer),
    *(subclassed(f"model.layers.0{name}") for name in ("", ".self_attn", ".mlp")),
    *(patched("forward", owner) for owner in (lambda model: type(model.model.layers[0]), lambda model: model.model)),
    *map(other_mlp_formula, (stock_class("Qwen3MLP"), lambda model: type(model.model.layers[0].mlp))),
]
