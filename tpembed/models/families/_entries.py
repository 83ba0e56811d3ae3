"""One plan for each family of transformers models, by the name of its package in `transformers.models`.

Here `decoder` is a path from the model's `base_model`, `head` a path from the model, and the others are patterns from
the decoder.
"""

from dataclasses import replace

from tpembed.models._plan import ModelPlan

_LLAMA = ModelPlan(
    decoder="",
    embedding="embed_tokens",
    head="lm_head",
    mlps=("layers.*.mlp",),
    attentions=("layers.*.self_attn",),
    attention_roles={"q_proj": "query", "k_proj": "key_value", "v_proj": "key_value", "o_proj": "output"},
)
_QWEN3 = replace(_LLAMA, attention_roles={**_LLAMA.attention_roles, "q_norm": "head_norm", "k_norm": "head_norm"})
_GEMMA2 = replace(
    _LLAMA, embedding_scale=("embed_scale", "scalar_embed_scale"), logit_softcap="final_logit_softcapping"
)

FAMILIES = {
    "gemma2": _GEMMA2,
    "gemma3": replace(_GEMMA2, attention_roles=_QWEN3.attention_roles),
    "gpt2": ModelPlan(decoder="", embedding="wte", head="lm_head", output_class="CausalLMOutputWithCrossAttentions"),
    "granite": replace(_LLAMA, logit_divisor="logits_scaling"),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "olmo2": replace(_LLAMA, attention_roles={**_LLAMA.attention_roles, "q_norm": "query_norm", "k_norm": "key_norm"}),
    "opt": ModelPlan(decoder="decoder", embedding="embed_tokens", head="lm_head"),
    "phi3": replace(
        _LLAMA, joined_gate_up="gate_up_proj", attention_roles={"qkv_proj": "query_key_value", "o_proj": "output"}
    ),
    "qwen2": _LLAMA,
    "qwen3": _QWEN3,
    "smollm3": _LLAMA,
}
