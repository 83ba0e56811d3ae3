"""A tiny model of any of transformers' types, made by shrinking its default config."""

import re
from pathlib import Path

import torch

from support.tiny_models import VOCAB, randomised, transformers

TABLE = Path(__file__).parents[2] / "docs" / "model-types.md"
NAMED = ["llama4", "llama4_text", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"]
NAMED += ["qwen3_next", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "mistral3", "ministral3", "mixtral", "glm4"]
NAMED += ["glm4_moe", "olmo3", "cohere2", "deepseek_v3", "gpt_oss", "lfm2", "granitemoe"]
_SIZES = {
    r"(unpadded_|padded_)?vocab_size(_per_layer_input)?": VOCAB,
    r"hidden_size|n_embd|d_model|embedding_size|embedding_dim|word_embed_proj_dim|lru_width|out_hidden_size": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim).*|n_inner|d_inner|dff|block_ff_dim": 48,
    r"(num_attention|n|attention|decoder_attention|encoder_attention|num|swa_num_attention)_heads?": 4,
    r"(num|swa_num|num_global)_(key_value|kv)_heads": 2,
    r"(global_|swa_|v_|swa_v_|attention_|qk_nope_|qk_rope_|index_)?head_dim|d_head|kv_channels": 8,
    r"(q|kv|o)_lora_rank|hidden_size_per_layer_input|laurel_rank": 16,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|index_n_heads|zero_expert_num": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|(mamba_)?n_groups": 1,
    r"linear_(key_|value_)?head_dim|mamba_(d_head|head_dim)|(mamba_d_|ssm_)state(_size)?|state_size": 8,
    r"linear_num_(key_|value_)?heads": 2,
    r"mamba_(n|num)_heads": 8,
    r"(mamba_)?chunk_size|sliding_window|rotary_dim": 4,
    r"n_positions|max_position_embeddings|max_seq_len": 64,
    r"pad_token_id": 3,
    r"image_token_(id|index)": VOCAB - 1,
    r"patch_size": 2,
    r"image_size|mm_tokens_per_image": 4,
    r"vision_output_dim|projector_(in|out)put_dim": 32,
    r"(bos|eos|decoder_start)_token_id": 2,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
}
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
# What shrinking cannot guess.
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_MAMBA_THEN_ATTENTION = {"layer_types": ["mamba", "attention"]}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "falcon_h1": {"mamba_d_ssm": 64},
    "granitemoehybrid": _MAMBA_THEN_ATTENTION,
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": None, "num_hidden_layers": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"vision_config": {"intermediate_size": 128}},
    "mamba2": {"num_heads": 8},
    "marian": {"decoder_vocab_size": VOCAB},
    "mistral3": {"vision_config": {"image_size": 8}},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen2_vl": {"text_config": _MROPE, "vision_config": {"embed_dim": 32}},
    "qwen2_5_vl": {"text_config": _MROPE, "vision_config": {"fullatt_block_indexes": [1]}},
    "qwen3_vl": {"vision_config": {"deepstack_visual_indexes": [0]}},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "zaya": {"num_experts_per_tok": 1},
}


# Types for images whose text model is tested too, besides those that are causal language models themselves.
WITH_IMAGES = ["llava", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]


def tiny_config_of(model_type, **changes):
    default = transformers.AutoConfig.for_model(model_type)
    settings = _shrunk(default.to_dict())
    for key, value in (_CHANGES.get(model_type, {}) | changes).items():
        settings[key] = settings[key] | value if isinstance(value, dict) and settings.get(key) else value
    del settings["model_type"]
    return type(default)(**settings)


def _shrunk(settings):
    depth = next((settings[name] for name in _LAYERS if settings.get(name)), 0)
    lists = [value for value in settings.values() if isinstance(value, list) and len(value) == depth > 2]
    # One layer of each kind, in order.
    firsts = {repr(kind): index for index, kind in reversed(list(enumerate(zip(*lists, strict=True))))}
    kept = sorted({0, 1, *sorted(firsts.values())[:4]})
    is_multi_head = settings.get("num_key_value_heads") == settings.get("num_attention_heads")
    result = {}
    for name, value in settings.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, dict) and (name.endswith("_config") or "rope" in name or "attention" in name):
            value = _shrunk(value)
        elif name == "mrope_section":
            value = [2, 1, 1]
        elif name in _LAYERS:
            value = len(kept)
        elif any(value is each for each in lists):
            value = [value[index] if size is None else size for index in kept]
        elif isinstance(value, float) and re.search("drop|jitter", name):
            value = 0.0
        elif isinstance(value, int | list) and size is not None and not isinstance(value, bool):
            value = 4 if name == "num_key_value_heads" and is_multi_head else size
        elif name == "is_decoder":
            value = True
        result[name] = value
    return {name: value for name, value in result.items() if name not in ("qk_head_dim", "per_layer_config")}


def tiny_model_of(model_type, **changes):
    config = tiny_config_of(model_type, **changes)
    has_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and hasattr(config, "text_config")
    auto = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        assert sum(each.numel() for each in auto.from_config(config).parameters()) < 20_000_000, "too large"
    return randomised(auto.from_config(config, dtype=torch.float32))


def listed_types():
    """The rows of the docs' table, by type, for the types that this version of transformers has."""
    rows = [line.strip("| \n").split(" | ") for line in TABLE.read_text().splitlines() if line.startswith("| `")]
    return {name.strip("`"): cells for name, *cells in rows if name.strip("`") in transformers.CONFIG_MAPPING}
