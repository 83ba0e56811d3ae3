"""tpembed's TRL trainers on several ranks, against TRL's own in one process."""

import inspect

import pytest
import torch
import torch.distributed as dist

import tpembed
from support.stacks import accelerate, forget_accelerate
from support.tiny_models import VOCAB, transformers
from support.trl_runs import (
    SAMPLING,
    WholeVocabulary,
    assert_same_results,
    dataset,
    new_trainer,
    results,
    reward,
    save_models,
    trl,
)
from support.word_tokenizer import word_tokenizer
from tpembed.integrations import trl as ours
from tpembed.integrations.transformers._subclasses import _methods, _names
from tpembed.testing import run_ranks

TEACHER = {"teacher_model": "gemma2"}
ONE_BATCH = {"scripted": True, "gradient_accumulation_steps": 1}
# At TP=2. The sampling trainers draw their own completions, which one seed makes the same as in one process.
WITH_PEERS = {
    "SFT": ("SFT", {"assistant_only_loss": True}),
    "DPO": ("DPO", {"lora": "adapter", "use_weighting": True}),
    "KTO": ("KTO", {"policy": "cohere2", "precompute_ref_log_probs": True}),
    "GRPO": ("GRPO", {"beta": 0.1, "entropy_coef": 0.05}),
    "RLOO": ("RLOO", {"lora": "config"}),
    "distillation": ("Distillation", {"policy": "cohere2", "given": {"teacher_model": "gemma4_text"}, "beta": 0.5}),
}
MORE_WITH_PEERS = {
    "SFT, experts": ("SFT", {"policy": "qwen3_moe", "router_aux_loss_coef": 0.1}),
    "DPO, capped logits": ("DPO", {"policy": "gemma4_text"}),
    "SFT, packed": ("SFT", {"packing": True, "max_length": 24, "lora": "config"}),
    "SFT, padding-free dft": ("SFT", {"padding_free": True, "max_length": None, "loss_type": "dft"}),
    "DPO, precomputed": ("DPO", {"given": {"ref_model": "other"}, "precompute_ref_log_probs": True}),
    "DPO, synced": ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 1, "loss_type": ["sigmoid", "sft"]}),
    "KTO, reference model": ("KTO", {"given": {"ref_model": "other"}}),
    "GRPO, two iterations": ("GRPO", {"lora": "adapter", "beta": 0.1, "num_iterations": 2, "generation_batch_size": 4}),
    "RLOO, long generations": ("RLOO", {"steps_per_generation": 4}),
    "distillation, two teachers": ("Distillation", {"given": {"teacher_model": ("gemma2", "granite")}, "beta": 1.0}),
}
# At dp=2 and TP=2. A sampling trainer's metrics depend on which samples share a micro-batch, so there is only one.
WITH_REPLICAS = {
    "SFT": ("SFT", {}),
    "DPO": ("DPO", {}),
    "DPO, synced": ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "DPO, adapter": ("DPO", {"lora": "adapter"}),
    "DPO, precomputed": ("DPO", {"lora": "config", "precompute_ref_log_probs": True}),
    "KTO": ("KTO", {"scripted": True}),
    "GRPO": ("GRPO", {**ONE_BATCH, "beta": 0.1, "log_completions": True, "num_completions_to_print": 0}),
    "GRPO, adapter": ("GRPO", {**ONE_BATCH, "beta": 0.1, "lora": "adapter"}),
    "RLOO": ("RLOO", ONE_BATCH),
    "distillation": ("Distillation", {**ONE_BATCH, "given": TEACHER, "beta": 0.0}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_models(folder)
    return folder


def run(kind, models, output, layout, options, eval_batch=None):
    trainer, whole = new_trainer(kind, models, output, layout, **options), WholeVocabulary()
    with whole.watching(trainer):
        trainer.train()
        trainer.evaluate()
    found = results(trainer, layout is not None)
    if eval_batch is not None:
        trainer.args.per_device_eval_batch_size = eval_batch
        found["logs"][-1]["eval_loss"] = trainer.evaluate()["eval_loss"]
    logged = list(trainer._logs["completion"]) if kind in SAMPLING else None
    return {**found, "whole": whole.seen, "completions": logged, "first draw": getattr(trainer, "first_draw", None)}


def cases(table, layout, *marks):
    return [pytest.param(*case, layout, id=f"{name}-{layout}", marks=marks) for name, case in table.items()]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("kind", "options", "layout"),
    [
        *cases(WITH_PEERS, (2, 1)),
        *cases(MORE_WITH_PEERS, (2, 1), pytest.mark.slow),
        *cases(WITH_REPLICAS, (2, 2), pytest.mark.slow),
    ],
)
def test_follows_trl_and_never_gathers_the_head(kind, options, layout, models, tmp_path):
    # These two average each device's batch by itself in evaluation.
    eval_batch = 2 if layout[1] == 2 and kind in ("SFT", "Distillation") else None
    expected = run(kind, models, tmp_path / "trl", None, options, eval_batch)
    ranks = run_ranks(run, layout[0] * layout[1], args=(kind, models, tmp_path / "ours", layout, options))
    for actual in ranks:
        assert_same_results(actual, expected)
        assert actual["completions"] == expected["completions"]
        # FSDP shards a policy and not its reference, so copying between them gathers each weight.
        assert actual["whole"] == set() or (layout[1] > 1 and "sync_ref_model" in options)
    # The watch does see a whole head, and the runs do train.
    assert expected["whole"] and all(logs["grad_norm"] > 1e-3 for logs in expected["logs"][:-1])
    if kind == "GRPO" and layout[1] == 2:
        # The replicas have the same prompt here.
        assert ranks[0]["first draw"] == ranks[1]["first draw"] != ranks[2]["first draw"] == ranks[3]["first draw"]


def resumed(kind, models, output, layout, options):
    options = {**options, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    runs = []
    for checkpoint in (None, str(output / "checkpoint-2")):
        trainer = new_trainer(kind, models, output, layout, **options)
        trainer.train(resume_from_checkpoint=checkpoint)
        runs.append(results(trainer, True))
        for logs in runs[-1]["logs"] if kind not in SAMPLING else ():
            # TRL counts these from where it resumes.
            logs.pop("num_tokens")
    trainer.save_model(str(output / "final"))
    return runs


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("kind", "options", "layout"),
    [
        *cases({"GRPO": ("GRPO", {"lora": "adapter", "beta": 0.1})}, (2, 1)),
        *cases({name: WITH_PEERS[name] for name in ("SFT", "DPO", "KTO", "distillation")}, (2, 1), pytest.mark.slow),
        *cases({"RLOO": ("RLOO", {})}, (2, 2), pytest.mark.slow),
    ],
)
def test_resumes_and_saves(kind, options, layout, models, tmp_path):
    whole_run, second_half = run_ranks(resumed, layout[0] * layout[1], args=(kind, models, tmp_path, layout, options))[
        0
    ]
    assert_same_results(second_half, whole_run)
    if "lora" in options:
        import peft

        base = transformers.AutoModelForCausalLM.from_pretrained(models / "policy")
        loaded = peft.PeftModel.from_pretrained(base, tmp_path / "final").state_dict()
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final").state_dict()
    torch.testing.assert_close(loaded, {name: second_half["weights"][name] for name in loaded}, rtol=0, atol=0)


def evaluated(kind, models, output, layout):
    options = {"eval_samples": 7, "per_device_eval_batch_size": 2, "scripted": kind in SAMPLING}
    given = {"DPO": {"ref_model": "other"}, "Distillation": TEACHER}.get(kind, {})
    trainer = new_trainer(kind, models, output, layout, given=given, **options)
    steps, log = [], trainer.log
    trainer.log = lambda *args: steps.append(len(trainer._metrics["eval"]["entropy"])) or log(*args)
    return trainer.evaluate()["eval_loss"], steps


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SFT", "DPO", "Distillation"])
def test_the_samples_that_fill_the_replicas_last_batch(kind, models, tmp_path):
    expected, _ = evaluated(kind, models, tmp_path, None)
    for loss, steps in run_ranks(evaluated, 2, args=(kind, models, tmp_path, (1, 2))):
        assert steps == [2]
        # A sampling trainer counts them, as in TRL.
        assert kind in SAMPLING or loss == pytest.approx(expected, rel=1e-5)


def by_name_in_bf16(models, output, sharded):
    """As a script that leaves loading and precision to the trainer, and uses the model's per-token outputs itself."""
    forget_accelerate()
    library, options = trl, {"use_cpu": not torch.cuda.is_available(), "bf16": True}
    if sharded:
        library, options["parallelism_config"] = ours, accelerate.ParallelismConfig(tp_size=2)
    args = library.DPOConfig(
        str(output), max_steps=2, logging_steps=1, save_strategy="no", disable_tqdm=True, **options
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(models / "granite")
    trainer = library.DPOTrainer(str(models / "gemma2"), reference, args, train_dataset=dataset("DPO", 16))
    torch.manual_seed(0)
    ids, lists = torch.randint(VOCAB, (2, 6)), torch.randint(-1, VOCAB, (2, 6, 3))
    lists[..., 0] = ids
    inputs = {"input_ids": ids, "labels": ids.masked_fill(ids < 30, -100), "support_ids": lists, "score_ids": lists}
    with torch.no_grad():
        output = trainer.model(**accelerate.utils.send_to_device(inputs, args.device), fused_lm_head=True)
    trainer.train()
    losses = [logs["loss"] for logs in trainer.state.log_history[:2]]
    return {name: value.cpu() for name, value in output.items()}, losses, tuple(trainer.ref_model.lm_head.weight.shape)


@pytest.mark.ranks
def test_models_by_name_or_unsharded_and_trls_outputs(models, tmp_path):
    outputs, losses, _ = by_name_in_bf16(models, tmp_path, False)
    for actual, actual_losses, _ in run_ranks(by_name_in_bf16, 2, args=(models, tmp_path, True)):
        torch.testing.assert_close(actual, outputs, rtol=1e-4, atol=1e-5)
        assert actual_losses == pytest.approx(losses, rel=0.03)


def classes_of_the_models(models, output):
    mesh, folder, found = tpembed.init_mesh(2), str(models / "qwen3_5"), []
    for policy in (folder, tpembed.from_pretrained(folder, mesh)):
        forget_accelerate()
        layout = accelerate.ParallelismConfig(tp_size=2)
        args = ours.DPOConfig(str(output), use_cpu=not torch.cuda.is_available(), parallelism_config=layout)
        trainer = ours.DPOTrainer(
            policy, None, args, train_dataset=dataset("DPO", 4), processing_class=word_tokenizer()
        )
        found.append({type(each).__name__ for each in (trainer.model, trainer.ref_model)})
    return found


@pytest.mark.ranks
def test_a_name_gives_the_stored_class_and_a_reference_that_of_its_policy(models, tmp_path):
    found = run_ranks(classes_of_the_models, 2, args=(models, tmp_path))[0]
    assert found == [{"Qwen3_5ForConditionalGeneration"}, {"Qwen3_5ForCausalLM"}]


def refusals(models, output):
    def build(kind="GRPO", config=ours.GRPOConfig, trainer=ours.GRPOTrainer, more=(), **changes):
        forget_accelerate()
        args = config(str(output), use_cpu=not torch.cuda.is_available(), **{"num_generations": 4, **changes})
        return trainer(model, reward, args, dataset(kind, 8), **dict(more))

    class ByRanks(ours.GRPOTrainer):
        def _get_train_sampler(self, dataset=None):
            return range(dist.get_world_size() * 8)

    class Theirs(trl.GRPOTrainer):
        def _calculate_rewards(self, *args):
            return super()._calculate_rewards(*args)

    class Between(ours.GRPOTrainer, Theirs):
        pass

    model = tpembed.from_pretrained(models / "policy", tpembed.init_mesh(2))
    for error, message, options in [
        (NotImplementedError, "use_vllm", {"use_vllm": True}),
        (NotImplementedError, "cast_lm_head_to_fp32", {"cast_lm_head_to_fp32": True}),
        (NotImplementedError, "support tools", {"more": {"tools": [reward]}}),
        (NotImplementedError, "ByRanks builds its own sampler", {"trainer": ByRanks}),
        (ValueError, "generation batch of 1 replica.* is 2", {"per_device_train_batch_size": 2}),
        (ValueError, "generation_batch_size is 12", {"generation_batch_size": 12}),
        (ValueError, "import the config from tpembed", {"config": trl.GRPOConfig, "generation_batch_size": 32}),
    ]:
        with pytest.raises(error, match=message):
            build(**options)
    with pytest.raises(ValueError, match="evaluation batch of 1 replica"):
        build(per_device_eval_batch_size=2).evaluate(dataset("GRPO", 4))
    with pytest.raises(TypeError, match="comes between"):
        build(trainer=Between).train()
    for options, sizes in [({"config": trl.GRPOConfig}, (8, 1)), ({"generation_batch_size": 24}, (24, 3))]:
        args = build(**options).args
        assert (args.generation_batch_size, args.steps_per_generation) == sizes


@pytest.mark.ranks
@pytest.mark.slow
def test_refusals_and_generation_batches(models, tmp_path):
    run_ranks(refusals, 2, args=(models, tmp_path))


@pytest.mark.parametrize("name", [name for name in ours.__all__ if name.endswith("Trainer")])
def test_every_method_of_trls_that_counts_ranks_or_reads_the_head_is_rebound(name):
    trainer = object.__new__(getattr(ours, name))
    trainer._mesh, stock = None, getattr(trl, name)
    replaced = trainer._replacements().keys() & vars(inspect.getmodule(stock)).keys()
    # `gather` is also the accelerator's method, and the loop over tools is refused.
    users = {
        function.__name__
        for function in _methods([stock])
        if _names(function) & replaced - {"gather"} or " gather(" in inspect.getsource(function)
    } - {"_tool_call_loop"}
    assert "__init__" in users
    assert [each for each in users if "_rebound" not in _names(inspect.unwrap(getattr(type(trainer), each)))] == []
