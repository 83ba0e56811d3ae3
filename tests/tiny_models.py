"""Small Hugging Face models and batches for them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
VOCAB = 101


def tiny_config(family="llama", **changes):
    sizes = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": True}
    return transformers.AutoConfig.for_model(family, **{**sizes, **heads, **tokens, **changes})


def tiny_model(family="llama", **changes):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    # Zero biases and all-ones norms would hide faults.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def batch(device, rows=4):
    ids = torch.randint(VOCAB, (rows, 12), device=device)
    ids[0, 5] = 3
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(ids.shape, device=device) < 0.3, -100)}
