"""One plan for each family of transformers models, by the name of its package in `transformers.models`.

Here `decoder` is a path from the model's `base_model`, `head` a path from the model, and the others are patterns from
the decoder. What an entry leaves out of a layer is found by trying the model's code, as all of it is in other models.
"""

from dataclasses import replace

from tpembed.models._plan import LayerPlan, ModelPlan

_VOCABULARY = ModelPlan(decoder="", embedding="embed_tokens", head="lm_head", loss="by_parts")
_LLAMA = replace(
    _VOCABULARY,
    mlps=("layers.*.mlp",),
    attentions=("layers.*.self_attn",),
    attention_roles={"q_proj": "query", "k_proj": "key_value", "v_proj": "key_value", "o_proj": "output"},
    layer=LayerPlan(),
)
_QWEN2 = replace(_LLAMA, layer=LayerPlan(windows="by_type"))
_QWEN3 = replace(_QWEN2, attention_roles={**_LLAMA.attention_roles, "q_norm": "head_norm", "k_norm": "head_norm"})
_NORMS_AFTER = ("post_attention_layernorm", "post_feedforward_layernorm")
_GEMMA_LAYER = LayerPlan(
    before=("input_layernorm", "pre_feedforward_layernorm"),
    after=_NORMS_AFTER,
    epsilon="eps",
    norm_offset=1.0,
    norm_widens=False,
    windows="by_type",
)
_GEMMA = replace(_LLAMA, logit_softcap="final_logit_softcapping")
_GLM = replace(_VOCABULARY, mlps=_LLAMA.mlps)
_GRANITE_LAYER = LayerPlan(scale="residual_multiplier", embedding_multiplier="embedding_multiplier")
_OLMO = replace(_LLAMA, attention_roles={**_LLAMA.attention_roles, "q_norm": "query_norm", "k_norm": "key_norm"})
_OLMO_LAYER = LayerPlan(before=(None, None), after=_NORMS_AFTER, norm_widens=False)
_QWEN2_VL = replace(_LLAMA, layer=LayerPlan(windows="by_type", has_own_decoder=True))


def _with_experts(dense: ModelPlan, layer: LayerPlan) -> ModelPlan:
    """Its own `forward` adds the routers' loss."""
    return replace(dense, mlps=(), layer=replace(layer, has_experts=True), loss="within_forward")


FAMILIES = {
    "gemma": replace(_LLAMA, layer=LayerPlan(epsilon="eps", norm_offset=1.0, norm_widens=False)),
    "gemma2": replace(_GEMMA, layer=replace(_GEMMA_LAYER, softcap="attn_logit_softcapping")),
    "gemma3": replace(_GEMMA, attention_roles=_QWEN3.attention_roles, layer=replace(_GEMMA_LAYER, rope_by_type=True)),
    "glm": _GLM,
    "glm4": _GLM,
    "glm4_moe": _with_experts(_QWEN3, LayerPlan()),
    "gpt2": replace(_VOCABULARY, embedding="wte", output_class="CausalLMOutputWithCrossAttentions"),
    "granite": replace(_LLAMA, logit_divisor="logits_scaling", layer=_GRANITE_LAYER),
    "granitemoe": _with_experts(_LLAMA, replace(_GRANITE_LAYER, mlp="block_sparse_moe")),
    "llama": _LLAMA,
    "ministral": _QWEN2,
    "mistral": replace(_LLAMA, layer=LayerPlan(windows="all")),
    "mixtral": _with_experts(_LLAMA, LayerPlan(windows="all")),
    "olmo2": replace(_OLMO, layer=_OLMO_LAYER),
    "olmo3": replace(_OLMO, layer=replace(_OLMO_LAYER, windows="by_type", rope_by_type=True)),
    "opt": replace(_VOCABULARY, decoder="decoder"),
    "phi3": replace(
        _LLAMA,
        attention_roles={"qkv_proj": "query_key_value", "o_proj": "output"},
        layer=LayerPlan(dropout=("resid_attn_dropout", "resid_mlp_dropout"), windows="all"),
    ),
    "qwen2": _QWEN2,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_moe": _with_experts(_QWEN2, LayerPlan(windows="by_type")),
    "qwen2_vl": _QWEN2_VL,
    "qwen3": _QWEN3,
    "qwen3_moe": _with_experts(_QWEN3, LayerPlan(windows="all")),
    "qwen3_vl": replace(_QWEN3, layer=LayerPlan(has_own_decoder=True)),
    "qwen3_vl_moe": _with_experts(_QWEN3, LayerPlan(has_own_decoder=True)),
    "smollm3": replace(_LLAMA, layer=LayerPlan(windows="by_type", uses_rope="use_rope")),
}
