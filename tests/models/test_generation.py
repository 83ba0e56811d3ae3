"""Every way to generate on several ranks, against transformers in one process."""

import contextlib
import copy
import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import tpembed
from support import assert_equal_across_ranks, seeded_mesh
from support.tiny_models import VOCAB, tiny_model, transformers
from tpembed.testing import run_ranks

pytestmark = pytest.mark.ranks
PROMPT = [[5, 6, 7, 5, 6, 7, 5]]


def pair(mesh, **changes):
    dense = tiny_model(**changes).eval()
    return tpembed.parallelize(copy.deepcopy(dense), mesh), dense.to(mesh.device_type)


def seed(number):
    torch.manual_seed(number), random.seed(number), np.random.seed(number)


def letters():
    """A tokenizer with a character for each id."""
    from tokenizers import Tokenizer, decoders, models

    vocabulary = {chr(ord("0") + number): number for number in range(VOCAB)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="3", eos_token="2")


def noise(draw):
    return lambda ids, scores: scores + 3 * torch.tensor(draw(scores.shape), device=scores.device).float()


def stop_when(condition):
    return [lambda ids, scores: torch.full((len(ids),), bool(condition(ids)), device=ids.device)]


def own_loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **kwargs):
    while not stopping_criteria(input_ids, None).all():
        best = logits_processor(input_ids, model(input_ids).logits[:, -1]).topk(5).indices
        input_ids = torch.cat([input_ids, best[:, random.randrange(5), None]], 1)
    return input_ids


class Streamer(list):
    put = list.append

    def end(self):
        pass


def options_by_rank(rank, assistant):
    """The first peer's scores count, and any peer's wish to stop. So one process is given rank `None`."""
    first, last = rank in (0, None), rank in (1, None)
    private = np.random.default_rng(0 if first else 1)
    own_noise, at_ten = [noise(private.standard_normal)], stop_when(lambda ids: ids.shape[1] >= 10)
    assistant.generation_config.update(
        num_assistant_tokens=2, num_assistant_tokens_schedule="heuristic", assistant_confidence_threshold=0.03
    )
    return {
        "max_time": {"max_time": 0.0 if last else 1e3},
        "max_time in a config": {"generation_config": transformers.GenerationConfig(max_time=0.0 if last else None)},
        "a criterion on one rank": {"stopping_criteria": at_ten if last else None},
        "a criterion that draws": {"stopping_criteria": stop_when(lambda _: random.random() * np.random.rand() < 0.1)},
        "draws on one rank": {"stopping_criteria": stop_when(lambda ids: first and torch.rand(1).to(ids) > 1)},
        "a processor with its own generator": {"logits_processor": own_noise},
        "a processor on one rank": {"logits_processor": [noise(lambda size: torch.randn(size).tolist())] * first},
        "allowed tokens": {"prefix_allowed_tokens_fn": lambda *_: private.integers(4, VOCAB, 9).tolist()},
        "a streamer on one rank": {"streamer": Streamer() if first else None},
        "stop strings": {"stop_strings": list("abcdefghijklmnop")[:: 1 if first else -1], "tokenizer": letters()},
        "a bias": {"sequence_bias": {(9,): 2.0}, "guidance_scale": 1.5},
        "beams": {"num_beams": 3, "logits_processor": own_noise, "stopping_criteria": at_ten if last else None},
        "prompt lookup": {"prompt_lookup_num_tokens": 3, "logits_processor": own_noise * first},
        "early exit": {"assistant_early_exit": 1, "stopping_criteria": at_ten if last else None},
        "an assistant": {"assistant_model": assistant},
        "an assistant and a clock": {"assistant_model": assistant, "max_time": 0.0 if last else 1e3},
        "a loop of one's own": {"custom_generate": own_loop, "stopping_criteria": at_ten if last else None},
        "synced_gpus": {"synced_gpus": rank == 1},
    }


def use_every_option():
    mesh, device = seeded_mesh()
    (model, dense), (sharded_assistant, assistant) = pair(mesh), pair(mesh, num_hidden_layers=1)
    unsharded = copy.deepcopy(assistant)
    if dist.get_rank() == 1:
        unsharded.lm_head.weight.data.neg_()
    attributes, ids = set(vars(model)), torch.tensor(PROMPT, device=device)
    cases = [(name, unsharded) for name in options_by_rank(None, assistant)] + [("an assistant", sharded_assistant)]
    for name, helper in cases:
        for sampling in (False, True):
            seed(0)
            common = {"do_sample": sampling, "max_new_tokens": 8}
            expected = dense.generate(ids, **common, **options_by_rank(None, assistant)[name])
            seed(dist.get_rank())
            actual = model.generate(ids, **common, **options_by_rank(dist.get_rank(), helper)[name])
            assert torch.equal(actual, expected), (name, sampling)
    assert set(vars(model)) == attributes

    # The clock ends this one, long before its length would.
    time.sleep(0.1 * dist.get_rank())
    timed = model.generate(ids, max_time=0.2, max_new_tokens=2000, eos_token_id=-1)
    assert_equal_across_ranks(timed)
    assert timed.shape[1] < 2000 and torch.equal(timed, dense.generate(ids, max_length=timed.shape[1], eos_token_id=-1))

    results = []
    for each, number in ((dense, 0), (model, dist.get_rank())):
        pipeline = transformers.pipeline("text-generation", each, tokenizer=letters())
        seed(number)
        results.append(pipeline(["abc", "de"], do_sample=True, top_k=3, max_new_tokens=6))
    assert results[0] == results[1]


@pytest.mark.slow
def test_every_option_keeps_peers_together():
    run_ranks(use_every_option, 2, timeout=200)


@torch.no_grad()
def count_messages():
    mesh, device = seeded_mesh()
    (model, _), ids, counts = pair(mesh), torch.tensor(PROMPT, device=device), []
    sent = mesh.get_group("tp")._get_sequence_number_for_group
    # Past the first calls, which compare the batches. Without gradients, every call outside `generate` does.
    with_gradients = torch.enable_grad()(lambda: model(ids))
    for _ in range(16):
        model(ids), with_gradients()
    for call in (
        with_gradients,
        *(lambda n=n: model.generate(ids, do_sample=True, min_new_tokens=n, max_new_tokens=n) for n in (2, 5)),
    ):
        before = sent()
        call()
        counts.append(sent() - before)
    a_pass, short, long = counts
    assert a_pass > 0 and long - short == 3 * a_pass


def test_plain_decoding_adds_no_collective_to_a_step():
    run_ranks(count_messages, 2)


def batching(**changes):
    config = transformers.GenerationConfig(do_sample=True, top_k=3, max_new_tokens=8, eos_token_id=-1, **changes)
    return config, transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32, use_cuda_graph=False)


def disagree():
    mesh, device = seeded_mesh()
    (model, dense), rank, ids = pair(mesh), dist.get_rank(), torch.tensor(PROMPT, device=device)
    embeds = dense.get_input_embeddings()(ids).detach()
    length = [transformers.MaxLengthCriteria(9 + rank)]
    for options, message in [
        ({"inputs": ids + rank}, "the prompt is"),
        ({"inputs": ids[:, rank:]}, "the prompt is"),
        ({"inputs": None, "inputs_embeds": embeds.roll(rank, 1)}, "inputs_embeds differs"),
        ({"attention_mask": (torch.arange(7, device=device) > rank).long()[None]}, "attention_mask is"),
        ({"max_new_tokens": 2 + rank}, "max_new_tokens is 2 on rank 0, but 3 on rank 1"),
        ({"do_sample": True, "temperature": 0.5 + rank}, "temperature is"),
        ({"assistant_model": dense if rank else None}, "assistant_model is"),
        ({"guidance_scale": 2.0, "negative_prompt_ids": ids + rank}, "negative_prompt_ids is"),
        ({"stopping_criteria": length}, "max_length is"),
    ]:
        with pytest.raises(ValueError, match=f"{message}.*data_rank"):
            model.generate(**{"inputs": ids, "max_new_tokens": 3, **options})
    with pytest.raises(RuntimeError, match="generated different tokens"):
        model.generate(ids, max_new_tokens=3, custom_generate=lambda *args, **kwargs: ids + rank)
    with pytest.raises(ValueError, match="the list of prompts is"):
        model.generate_batch([[5, 6 + rank]], *batching())
    with pytest.raises(ValueError, match="temperature is"):
        model.generate_batch(PROMPT, *batching(temperature=0.5 + rank))
    rounded = model.generate(inputs_embeds=embeds * (1 + 1e-7 * rank), max_new_tokens=3)
    assert torch.equal(rounded, dense.generate(inputs_embeds=embeds, max_new_tokens=3))


def test_peers_with_different_prompts_or_options_raise():
    run_ranks(disagree, 2, timeout=120)


def sample_in_batches():
    mesh, device = seeded_mesh(2)
    (model, dense), replica = pair(mesh), tpembed.data_rank(mesh)[0]
    prompts = [[5, 6, 7 + replica], [8, 9, 10, 11]][replica:]
    if dist.get_rank() % 2:
        # As a program does that draws on one rank while the manager's thread samples.
        model.register_forward_hook(lambda *_: torch.rand(1, device=device).numel() and None)
    torch.manual_seed(dist.get_rank())
    results = model.generate_batch(prompts, *batching()).values()
    assert [result.prompt_ids for result in results] == prompts
    for result in results:
        tokens = torch.tensor(result.generated_tokens, device=device)
        assert_equal_across_ranks(tokens, mesh.get_group("tp"))
        ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
        best = dense(ids).logits[0, -9:-1].topk(3).indices
        assert (best == tokens[:, None]).any(1).all() and not torch.equal(best[:, 0], tokens)


def test_continuous_batching_samples_from_the_top_k_on_all_peers():
    run_ranks(sample_in_batches, 4, timeout=120)


def generate_on_replicas(tp, dp_shard, lora):
    mesh, device = seeded_mesh(tp, dp_shard=dp_shard)
    models = []
    for layers in (2, 1):
        dense = tiny_model(num_hidden_layers=layers)
        if lora and layers == 2:
            import peft

            dense = peft.get_peft_model(dense, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        model = tpembed.data_parallel(tpembed.parallelize(copy.deepcopy(dense), mesh), mesh)
        models += [model.eval(), dense.eval().to(device)]
    (model, dense, assistant, dense_assistant), replica = models, tpembed.data_rank(mesh)[0]
    ids = torch.tensor(PROMPT, device=device)[:, 4 * replica :]
    at_eight = stop_when(lambda ids: ids.shape[1] >= 8)
    for options in (
        {"do_sample": True, "synced_gpus": True},
        {"num_beams": 2},
        {"cache_implementation": "static", "disable_compile": True, "prefill_chunk_size": 2},
        {"guidance_scale": 1.5},
        {"prompt_lookup_num_tokens": 2, "stopping_criteria": at_eight},
        {"assistant_early_exit": 1},
        {"assistant_model": assistant},
    )[: 1 if lora else None]:
        options |= {"input_ids": ids, "max_new_tokens": 2 + 3 * replica}
        alone = {"assistant_model": dense_assistant if "assistant_model" in options else None, "synced_gpus": False}
        seed(replica)
        expected = dense.generate(**options | alone)
        seed(replica + 9 * (dist.get_rank() % tp))
        assert torch.equal(model.generate(**options), expected), options
    with pytest.raises(ValueError, match="the prompt is") if replica == 0 and tp > 1 else contextlib.nullcontext():
        assert (
            model.generate(ids + (dist.get_rank() == 0), min_new_tokens=2, max_new_tokens=2).shape[1]
            == ids.shape[1] + 2
        )
    if dp_shard > 1:
        with pytest.raises(NotImplementedError, match="dp_shard=1"):
            model.generate_batch(PROMPT, *batching())
    elif replica == 1:
        assert torch.equal(model.generate(ids, max_new_tokens=2), dense.generate(ids, max_new_tokens=2))


@pytest.mark.parametrize(("tp", "dp_shard", "lora"), [(2, 2, False), (2, 2, True), (2, 1, False), (1, 2, False)])
def test_replicas_end_at_different_lengths(tp, dp_shard, lora):
    if lora:
        pytest.importorskip("peft")
    run_ranks(generate_on_replicas, 2 * tp, args=[tp, dp_shard, lora], timeout=200)
