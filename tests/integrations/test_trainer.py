"""tpembed's Trainer on several ranks, against the stock one in one process."""

import copy
import dataclasses
import inspect
import re

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils.data import DistributedSampler

import tpembed
from support.stacks import NoisySamples, accelerate, assert_same_run, forget_accelerate, new_model, samples
from support.tiny_models import VOCAB, tiny_model, transformers
from tpembed.integrations.accelerate import Accelerator, mesh_from_config
from tpembed.integrations.transformers import Trainer
from tpembed.integrations.transformers._private import PrivateOverrides
from tpembed.testing import run_ranks

# Within the second epoch, whose order differs from the first's.
SAVED_STEP = 4
FIGURES = ("loss", "grad_norm", "learning_rate", "num_input_tokens_seen")


def arguments(folder, replicas=1, **changes):
    forget_accelerate()
    settings = {
        "per_device_train_batch_size": 4 // replicas,
        "per_device_eval_batch_size": 4 // replicas,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        # A large eps keeps the gradients' scale visible in the weights.
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_steps": SAVED_STEP,
        "include_num_input_tokens_seen": "non_padding",
        "disable_tqdm": True,
        "use_cpu": not torch.cuda.is_available(),
    }
    return transformers.TrainingArguments(str(folder), **{**settings, **changes})


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


def new_trainer(folder, layout, seed=0, lora=False, **changes):
    """`layout` is `(tp, dp_shard)`, or `None` for the stock trainer."""
    model = with_lora(new_model(seed)) if lora else new_model(seed)
    data = {"train_dataset": samples(), "eval_dataset": samples(8)}
    if layout is None:
        # In one batch, the stock class's loss is the mean over all tokens.
        return transformers.Trainer(
            model, arguments(folder, use_cpu=True, per_device_eval_batch_size=8, **changes), **data
        )
    tp, dp_shard = layout
    if dp_shard > 1:
        changes["parallelism_config"] = accelerate.ParallelismConfig(tp_size=tp, dp_shard_size=dp_shard)
        mesh = mesh_from_config(changes["parallelism_config"])
    else:
        mesh = tpembed.init_mesh(tp)
    args = arguments(folder, tpembed.data_rank(mesh)[1], **changes)
    return Trainer(tpembed.parallelize(model, mesh), args, **data)


def lower_loss_scale(trainer):
    """At the default scale, the first steps in fp16 could overflow and be skipped."""
    if scaler := trainer.accelerator.scaler:
        scaler.load_state_dict({**scaler.state_dict(), "scale": 256.0})


def train(folder, layout=None, resume=None, **changes):
    trainer = new_trainer(folder, layout, seed=int(resume is not None), **changes)
    lower_loss_scale(trainer)
    # Evaluation prepares the model too, but must not keep training from making it data-parallel.
    trainer.evaluate()
    trainer.train(resume_from_checkpoint=resume)
    steps = [[entry[name] for name in FIGURES] for entry in trainer.state.log_history if "loss" in entry]
    trainer.save_model()
    return {
        "steps": steps[SAVED_STEP if resume else 0 :],
        "weights": tpembed.full_state_dict(trainer.model),
        "eval_loss": trainer.evaluate()["eval_loss"],
        "logits": torch.from_numpy(trainer.predict(samples(7)).predictions),
        "flos": trainer.state.total_flos,
    }


def stock_run(folder, **changes):
    run = train(folder, **changes)
    forget_accelerate()
    assert all(norm > 0.5 for _, norm, *_ in run["steps"])
    return run


def assert_same_results(run, stock, first_step=0):
    assert_same_run(run, stock, first_step)
    assert (run["eval_loss"], run["flos"]) == pytest.approx((stock["eval_loss"], stock["flos"]), rel=1e-5)
    torch.testing.assert_close(run["logits"], stock["logits"], rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return stock_run(tmp_path_factory.mktemp("stock"))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("saving", "resuming"),
    [((2, (2, 1)), (4, (2, 1))), pytest.param((4, (2, 2)), (2, (2, 1)), marks=pytest.mark.slow)],
    ids=["tp2_then_replicate2_tp2", "shard2_tp2_then_tp2"],
)
def test_training_saving_and_resuming_match_one_process(stock, tmp_path, saving, resuming):
    ranks, layout = saving
    for run in run_ranks(train, ranks, args=[tmp_path, layout]):
        assert_same_results(run, stock)
    for folder in (tmp_path, tmp_path / "checkpoint-6"):
        exported = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(dict(exported.state_dict()), run["weights"], rtol=0, atol=0)
    ranks, layout = resuming
    saved = str(tmp_path / f"checkpoint-{SAVED_STEP}")
    for run in run_ranks(train, ranks, args=[tmp_path / "resumed", layout, saved]):
        assert_same_results(run, stock, SAVED_STEP)


@pytest.mark.ranks
@pytest.mark.slow
def test_smoothing_recomputation_and_the_best_model_match_one_process(tmp_path):
    # The "best" model is then the first one saved, and not the last.
    best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps", "eval_steps": 1}
    changes = {"label_smoothing_factor": 0.1, "gradient_checkpointing": True, "save_only_model": True, **best}
    changes.update(save_steps=1, max_steps=3, save_total_limit=1, learning_rate=0.03)
    stock = stock_run(tmp_path / "stock", **changes)
    (kept,) = (path.name for path in (tmp_path / "stock").glob("checkpoint-*"))
    assert kept != "checkpoint-3"
    for run in run_ranks(train, 4, args=[tmp_path / "ours", (2, 1)], kwargs=changes):
        assert_same_results(run, stock)
    assert [path.name for path in (tmp_path / "ours").glob("checkpoint-*")] == [kept]


@pytest.mark.ranks
@pytest.mark.slow
def test_lora_matches_one_process_and_saves_in_pefts_format(tmp_path):
    peft = pytest.importorskip("peft")
    stock = stock_run(tmp_path / "stock", lora=True, max_steps=2)
    for run in run_ranks(train, 4, args=[tmp_path / "ours", (2, 2)], kwargs={"lora": True, "max_steps": 2}):
        assert_same_results(run, stock)
    loaded = peft.PeftModel.from_pretrained(new_model(), tmp_path / "ours", torch_device="cpu")
    torch.testing.assert_close(dict(loaded.state_dict()), run["weights"], rtol=0, atol=0)


def resume_lora(folder):
    changes = {"lora": True, "max_steps": 3, "save_steps": 1}
    first = new_trainer(folder / "first", (2, 1), **changes)
    first.train()
    saved = str(folder / "first/checkpoint-2")
    with pytest.raises(ValueError, match="other base weights"):
        new_trainer(folder / "other", (2, 1), seed=1, **changes).train(saved)
    second = new_trainer(folder / "second", (2, 1), **changes)
    second.save_frozen_weights = True
    second.train(saved)
    torch.testing.assert_close(tpembed.full_state_dict(second.model), tpembed.full_state_dict(first.model))


@pytest.mark.ranks
def test_lora_checkpoints_hold_no_base_weights_and_resume_only_on_the_same(tmp_path):
    pytest.importorskip("peft")
    run_ranks(resume_lora, 2, args=[tmp_path])
    for run, is_small in (("first", True), ("second", False)):
        names = [name for file in (tmp_path / run).glob("checkpoint-3/tpembed-*-model-*") for name in load_file(file)]
        assert names and all("lora_" in name for name in names) == is_small


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("saving", "resuming"),
    [((2, (2, 1)), None), pytest.param((4, (2, 2)), (4, (2, 1)), marks=pytest.mark.slow)],
    ids=["tp2", "shard2_tp2_then_replicate2_tp2"],
)
def test_neftune_and_adafactor_match_one_process(tmp_path, saving, resuming):
    changes = {"optim": "adafactor", "max_steps": 6 if resuming else 3}
    # A GPU draws other noise than the stock run on the CPU.
    changes["neftune_noise_alpha"] = None if torch.cuda.is_available() else 5.0
    stock = stock_run(tmp_path / "stock", **changes)
    for run in run_ranks(train, saving[0], args=[tmp_path, saving[1]], kwargs=changes):
        assert_same_results(run, stock)
    if resuming:
        saved = str(tmp_path / f"checkpoint-{SAVED_STEP}")
        for run in run_ranks(train, resuming[0], args=[tmp_path / "resumed", resuming[1], saved], kwargs=changes):
            assert_same_results(run, stock, SAVED_STEP)


def noise_in_two_steps(folder):
    trainer, seen = new_trainer(folder, (2, 1), neftune_noise_alpha=5.0, max_steps=2, save_strategy="no"), []
    embedding = trainer.model.get_input_embeddings()

    def before_noise(module, args, output):
        # Peers fall out of step when one draws alone, as a callback might.
        torch.rand(dist.get_rank() % 2, device=output.device)
        seen.append(-output.detach().cpu())

    def after_noise(module, args):
        seen[-1] += args[0].detach().cpu()

    embedding.register_forward_hook(before_noise)
    trainer.model.model.layers[0].register_forward_pre_hook(after_noise)
    trainer.train()
    trainer.model(torch.ones(2, 12, dtype=torch.long, device=embedding.weight.device))
    return torch.stack(seen)


@pytest.mark.ranks
def test_peers_share_neftunes_noise_and_replicas_do_not(tmp_path):
    first, peer, second, _ = run_ranks(noise_in_two_steps, 4, args=[tmp_path])
    assert torch.equal(first, peer) and not torch.allclose(first, second, atol=0.01)
    assert first[:-1].abs().max().item() == pytest.approx(5 / (12 * 32) ** 0.5, rel=0.01) and not first[-1].any()


def save_an_added_adapter(folder):
    import peft

    model = new_model()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    trainer = Trainer(tpembed.parallelize(model, tpembed.init_mesh(2)), arguments(folder))
    trainer.save_model()
    # Only rank 0 writes, but no rank is left waiting for it.
    with pytest.raises(OSError, match="Not a directory"):
        trainer.save_model(str(folder / "adapter_config.json" / "within"))
    (folder / "taken/training_args.bin").mkdir(parents=True, exist_ok=True)
    with pytest.raises(RuntimeError, match="Is a directory"):
        trainer.save_model(str(folder / "taken"))
    loaded = peft.PeftModel.from_pretrained(new_model(), folder, torch_device="cpu").get_base_model()
    torch.testing.assert_close(dict(loaded.state_dict()), tpembed.full_state_dict(model), rtol=0, atol=0)


@pytest.mark.ranks
def test_an_adapter_from_add_adapter_saves_in_pefts_format(tmp_path):
    pytest.importorskip("peft")
    run_ranks(save_an_added_adapter, 2, args=[tmp_path])


@pytest.mark.ranks
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(stock, tmp_path, precision):
    run, _ = run_ranks(train, 2, args=[tmp_path, (2, 1)], kwargs={precision: True, "save_strategy": "no"})
    assert run["steps"][0] != pytest.approx(stock["steps"][0], rel=2e-6)
    torch.testing.assert_close(torch.tensor(run["steps"]), torch.tensor(stock["steps"]), rtol=0.05, atol=0)


class Bigrams(torch.nn.Module):
    def __init__(self, mesh=None):
        super().__init__()
        self.embedding = tpembed.VocabParallelEmbedding(VOCAB, 8, mesh=mesh)
        self.head = tpembed.VocabParallelLMHead(8, VOCAB, mesh=mesh)
        self.head.weight = self.embedding.weight

    def forward(self, input_ids, labels):
        return {"loss": self.head(self.embedding(input_ids[:, :-1]), labels[:, 1:])}


def train_own_module(folder):
    """Adagrad creates its state at once, and compiling keeps the stock trainer from preparing the model twice."""
    # In any other precision, compiling would turn TF32 on for the later tests in these ranks.
    args = arguments(folder, 2, max_steps=2, optim="adagrad", torch_compile_backend="eager", fp16=True)
    torch.manual_seed(0)
    model = Bigrams(tpembed.init_mesh(1))
    trainer = Trainer(model, args, train_dataset=samples(8), eval_dataset=samples(8))
    lower_loss_scale(trainer)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    trainer.save_model()
    return tpembed.full_state_dict(model)


@pytest.mark.ranks
def test_a_module_of_ones_own_trains_compiled_and_saves_its_weights(tmp_path):
    for weights in run_ranks(train_own_module, 2, args=[tmp_path]):
        torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), weights, rtol=0, atol=0)


class Reseed(transformers.TrainerCallback):
    def on_epoch_begin(self, *args, **kwargs):
        torch.manual_seed(dist.get_rank())


def train_on_random_data(folder):
    """The model raises if its peers get different batches."""
    for resume in (None, str(folder / "checkpoint-1")):
        trainer = new_trainer(folder, (2, 1), per_device_train_batch_size=2, save_steps=1, max_steps=2)
        trainer.train_dataset = NoisySamples()
        trainer.add_callback(Reseed())
        assert trainer.train(resume).global_step == 2
    other = new_trainer(folder, (2, 1), seed=1)
    other._load_from_checkpoint(str(folder / "checkpoint-2"))
    torch.testing.assert_close(*(tpembed.full_state_dict(each.model) for each in (other, trainer)), rtol=0, atol=0)


@pytest.mark.ranks
def test_peers_share_random_data_also_after_resuming(tmp_path):
    run_ranks(train_on_random_data, 2, args=[tmp_path])


class Draw(transformers.TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        self.last = torch.rand(()).item()


def resume_replicas_as_peers(folder):
    draws = []
    for layout, resume in (((1, 1), None), ((2, 1), str(folder / "checkpoint-1"))):
        trainer = new_trainer(folder, layout, save_steps=1, max_steps=2)
        trainer.add_callback(draw := Draw())
        trainer.add_callback(Reseed())
        trainer.train(resume)
        draws.append(draw.last)
    return draws


@pytest.mark.ranks
def test_peers_resume_with_their_replicas_random_state(tmp_path):
    (first, resumed), (second, resumed_peer) = run_ranks(resume_replicas_as_peers, 2, args=[tmp_path])
    assert first == resumed == resumed_peer != second


class OnOneRank(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = dist.get_rank() == 0

    def on_save(self, args, state, control, **kwargs):
        control.should_training_stop = dist.get_rank() == 1


def stop_on_one_rank(folder):
    trainer = new_trainer(folder, (2, 1))
    trainer.add_callback(OnOneRank())
    return trainer.train().global_step


@pytest.mark.ranks
def test_all_ranks_do_what_a_callback_asks_of_one(tmp_path):
    assert run_ranks(stop_on_one_rank, 2, args=[tmp_path], timeout=120) == [1, 1]
    assert (tmp_path / "checkpoint-1/tpembed-checkpoint.json").is_file()


class Asks(transformers.TrainerCallback):
    """Sets one flag at one event, and lists the evaluations and saves."""

    # The name of a module says nothing about who wrote a class.
    __module__ = "transformers.mine"

    def __init__(self, event, flag):
        self.done = []
        self.on_evaluate = lambda args, state, *_, **__: self.done.append(("evaluate", state.global_step))
        self.on_save = lambda args, state, *_, **__: self.done.append(("save", state.global_step))
        record = getattr(self, event)

        def ask(args, state, control, **kwargs):
            record(args, state, control)
            if flag:
                setattr(control, flag, True)

        setattr(self, event, ask)


WISHES = [
    ("on_train_begin", "should_training_stop", {}),
    ("on_step_begin", "should_epoch_stop", {}),
    ("on_substep_end", "should_training_stop", {}),
    ("on_log", "should_evaluate", {"max_steps": 1}),
    ("on_evaluate", "should_save", {"max_steps": 1, "eval_strategy": "steps"}),
]


def follow_wishes(folder, layout):
    outcomes = []
    for event, flag, changes in WISHES:
        trainer = new_trainer(folder, layout, save_strategy="no", **changes)
        trainer.add_callback(asks := Asks(event, flag if layout is None or dist.get_rank() == 1 else None))
        outcomes.append((trainer.train().global_step, asks.done))
    forget_accelerate()
    return outcomes


@pytest.mark.ranks
@pytest.mark.slow
def test_a_callback_on_one_rank_acts_from_any_event_as_in_one_process(tmp_path):
    stock = follow_wishes(tmp_path / "stock", None)
    assert run_ranks(follow_wishes, 2, args=[tmp_path / "ours", (2, 1)], timeout=120) == [stock, stock]


class Stream(torch.utils.data.IterableDataset):
    """Only the first rank has the samples in their order."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items[:: -1 if dist.is_initialized() and dist.get_rank() else 1])


def packed(rows):
    rows = [{"input_ids": row["input_ids"][row["attention_mask"].bool()].tolist()} for row in rows]
    return transformers.DataCollatorWithFlattening()(rows)


def mean_over_tokens(model, rows):
    inputs = torch.utils.data.default_collate(rows)
    logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:]).item()


class MeanOverSamples(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs, labels = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]), inputs["labels"][:, 1:]
        losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels, reduction="none")
        return (losses.sum(1) / (labels != -100).sum(1)).mean(), outputs


def count_tokens(folder, tp, dp_shard):
    mesh = tpembed.init_mesh(tp, dp_shard=dp_shard)
    replicas = tpembed.data_rank(mesh)[1]

    def build(family="llama", kind=Trainer, data=None, **changes):
        torch.manual_seed(0)
        dense = tiny_model(family, num_hidden_layers=1, use_cache=False)
        model = tpembed.data_parallel(tpembed.parallelize(copy.deepcopy(dense), mesh), mesh)
        args = arguments(folder, per_device_eval_batch_size=2, save_strategy="no", **changes)
        return kind(model, args, train_dataset=data), dense

    trainer, dense = build()
    for count in (5, 7):
        rows = samples(count)
        expected = pytest.approx(mean_over_tokens(dense, rows), rel=1e-5)
        for data in (rows, Stream(rows) if replicas > 1 else rows):
            metrics = trainer.evaluate(data)
            assert metrics["eval_loss"] == expected
            for figures in (metrics, trainer.state.log_history[-1]):
                assert round(figures["eval_steps_per_second"] * figures["eval_runtime"]) == -(-count // (2 * replicas))
                assert round(figures["eval_samples_per_second"] * figures["eval_runtime"]) == count
            output = trainer.predict(data)
            assert output.metrics["test_loss"] == expected
            assert output.label_ids.tolist() == [row["labels"].tolist() for row in rows]
            assert round(output.metrics["test_steps_per_second"] * output.metrics["test_runtime"]) == -(
                -count // (2 * replicas)
            )
    trainer.data_collator = packed
    assert trainer.evaluate(rows)["eval_loss"] == expected
    each = [mean_over_tokens(dense, [row]) for row in rows]
    assert build(kind=MeanOverSamples)[0].evaluate(rows)["eval_loss"] == pytest.approx(sum(each) / 7, rel=1e-5)

    rows = [{"input_ids": ids, "attention_mask": ids * 0 + 1, "labels": ids} for ids in torch.arange(64).view(8, 8)]
    trainer, dense = build("gpt2", data=rows, max_steps=1, per_device_train_batch_size=4 // replicas)
    expected = pytest.approx(mean_over_tokens(dense, rows), rel=1e-5)
    assert trainer.evaluate(rows)["eval_loss"] == expected and trainer.train().training_loss == expected


@pytest.mark.ranks
@pytest.mark.parametrize(("ranks", "tp", "dp_shard"), [(2, 2, 1), (2, 1, 1), (4, 2, 2)])
def test_losses_are_the_mean_over_the_real_tokens(tmp_path, ranks, tp, dp_shard):
    run_ranks(count_tokens, ranks, args=[tmp_path, tp, dp_shard], timeout=200)


def train_on_a_stream(folder, layout, resume=None):
    trainer = new_trainer(folder, layout, max_steps=3, save_steps=1)
    trainer.train_dataset = Stream(samples())
    trainer.train(resume)
    forget_accelerate()
    return tpembed.full_state_dict(trainer.model)


@pytest.mark.ranks
def test_replicas_train_and_resume_on_one_reading_of_a_stream(tmp_path):
    stock = train_on_a_stream(tmp_path / "stock", None)
    for resume in (None, str(tmp_path / "checkpoint-1")):
        for weights in run_ranks(train_on_a_stream, 2, args=[tmp_path, (1, 1), resume]):
            torch.testing.assert_close(weights, stock, rtol=1e-4, atol=1e-5)


def in_repeated_blocks(data, block):
    """As TRL's GRPO repeats each block of prompts, once for each step that trains on its completions."""
    return [index for start in range(0, len(data), block) for index in 2 * list(range(start, start + block))]


@dataclasses.dataclass
class BlockArguments(transformers.TrainingArguments):
    def __post_init__(self):
        super().__post_init__()
        self.block = self.per_device_train_batch_size * self.world_size


class BlocksFromArguments(Trainer):
    def _get_train_sampler(self, data=None):
        return in_repeated_blocks(data, self.args.block)


class BlocksFromAccelerator(Trainer):
    def block(self):
        return self.args.per_device_train_batch_size * self.accelerator.num_processes

    def _get_train_sampler(self, data=None):
        return in_repeated_blocks(data, self.block())


def own_share(data):
    return torch.utils.data.DataLoader(data[dist.get_rank() :: dist.get_world_size()], 4)


class OwnShare(Trainer):
    def get_train_dataloader(self):
        return own_share(self.train_dataset)


class Distributed(Trainer):
    def _get_train_sampler(self, data=None):
        return DistributedSampler(data)


class BlocksFromState(BlocksFromAccelerator):
    def block(self):
        return self.args.per_device_train_batch_size * accelerate.PartialState().num_processes


class NamedLikeALibrary(Trainer):
    __module__ = "datasets"

    def get_train_dataloader(self):
        return own_share(self.train_dataset)


class DistributedOverReplicas(Trainer):
    def _get_train_sampler(self, data=None):
        return in_repeated_blocks(DistributedSampler(data, self.accelerator.num_processes, 0), 4)


class BlocksForReplicas(BlocksFromAccelerator):
    def block(self):
        return self.args.per_device_train_batch_size * self.accelerator.num_processes // self.get_tp_size()


class OnlyAsksAboutProcesses(Trainer):
    def _get_train_sampler(self, data=None):
        if self.args.world_size > 1 and dist.get_world_size() != 1:
            print(f"{self.accelerator.num_processes} processes")
        return in_repeated_blocks(data, 4)


def use_subclasses(folder):
    def first_ids(kind, tp=2):
        args = arguments(folder)
        if kind is BlocksFromArguments:
            args = BlockArguments(str(folder), use_cpu=args.use_cpu, per_device_train_batch_size=4)
        model = tpembed.parallelize(new_model(), tpembed.init_mesh(tp))
        loader = kind(model, args, train_dataset=[{"input_ids": [n]} for n in range(8)]).get_train_dataloader()
        return [n for batch in loader for n in batch["input_ids"].flatten().tolist()]

    for kind, place in [
        (BlocksFromArguments, "BlockArguments.__post_init__ sizes it by world_size"),
        (BlocksFromState, "block sizes it by PartialState.num_processes"),
        (NamedLikeALibrary, "own_share sizes it by get_world_size"),
        (OwnShare, "own_share sizes it by get_world_size"),
    ]:
        with pytest.raises(NotImplementedError, match=f"{place}.*accelerator.num_processes"):
            first_ids(kind)
    with pytest.raises(ValueError, match="DistributedSampler has already split"):
        first_ids(Distributed)
    for kind in (BlocksFromAccelerator, BlocksForReplicas, DistributedOverReplicas, OnlyAsksAboutProcesses):
        assert first_ids(kind) == [0, 1, 2, 3] * 2 + [4, 5, 6, 7] * 2
    assert first_ids(BlocksFromArguments, tp=1) == [4 * dist.get_rank() + n for n in range(4)] * 2


@pytest.mark.ranks
def test_subclasses_that_size_their_data_by_processes_are_refused(tmp_path):
    run_ranks(use_subclasses, 2, args=[tmp_path])


class ScalesItsLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss * self.args.world_size


class MixesCounts(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        dist.all_reduce(tokens := (inputs["labels"][:, 1:] != -100).sum())
        return model(**inputs, num_items_in_batch=tokens).loss * self.accelerator.num_processes


def scale_by_processes(folder, layout):
    class Scales(transformers.Trainer if layout is None else Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.tokens += self.accelerator.gather(inputs["attention_mask"].sum()).sum().item()
            return model(**inputs, num_items_in_batch=num_items_in_batch).loss * self.accelerator.num_processes

    like = new_trainer(folder, layout, max_steps=2, save_strategy="no")
    trainer = Scales(like.model, like.args, train_dataset=samples())
    trainer.tokens = 0
    trainer.train()
    steps = [[entry[name] for name in FIGURES] for entry in trainer.state.log_history if "loss" in entry]
    counts = trainer.tokens, trainer.get_total_train_batch_size(trainer.args)
    forget_accelerate()
    return {"steps": steps, "weights": tpembed.full_state_dict(trainer.model), "counts": counts}


@pytest.mark.ranks
def test_a_subclass_that_counts_with_the_accelerator_matches_one_process(tmp_path):
    stock = scale_by_processes(tmp_path, None)
    for run in run_ranks(scale_by_processes, 4, args=[tmp_path, (2, 1)]):
        assert_same_run(run, stock)
        assert run["counts"] == stock["counts"]


def refuse(folder):
    model = tpembed.parallelize(new_model(), tpembed.init_mesh(2))
    for name, value in {
        "optim": "adamw_bnb_8bit",
        "use_liger_kernel": True,
        "auto_find_batch_size": True,
        "save_on_each_node": True,
        "bf16_full_eval": True,
        "average_tokens_across_devices": False,
        "train_sampling_strategy": "batch_rebalance",
        "fsdp": True,
    }.items():
        with pytest.raises(NotImplementedError, match=f"does not support {name}"):
            Trainer(model, arguments(folder, **{name: value}))
    with pytest.raises(NotImplementedError, match=r"compute_loss computes with world_size.*accelerator\.num_processes"):
        ScalesItsLoss(model, arguments(folder), train_dataset=samples()).train()
    with pytest.raises(NotImplementedError, match=r"compute_loss computes with all_reduce.*accelerator\.reduce"):
        MixesCounts(model, arguments(folder), train_dataset=samples()).train()
    with pytest.raises(NotImplementedError, match="model_init"):
        Trainer(model_init=new_model, args=arguments(folder))
    with pytest.raises(ValueError, match="asks for dp_replicate=1 x dp_shard=2 x tp=1"):
        Trainer(model, arguments(folder, parallelism_config=accelerate.ParallelismConfig(dp_shard_size=2)))
    with pytest.raises(ValueError, match="use_cpu=True"):
        Trainer(model, arguments(folder, use_cpu=torch.cuda.is_available()))
    with pytest.raises(FileNotFoundError, match="Only a checkpoint that tpembed's Trainer saved"):
        Trainer(model, arguments(folder), train_dataset=samples()).train(str(folder))
    with pytest.raises(ValueError, match="is not sharded"):
        args = arguments(folder, parallelism_config=accelerate.ParallelismConfig(tp_size=2))
        Trainer(new_model(), args, train_dataset=samples()).train()


@pytest.mark.ranks
def test_what_cannot_work_is_refused_on_every_rank(tmp_path):
    run_ranks(refuse, 2, args=[tmp_path])


def use_stock_classes(folder):
    mesh = tpembed.init_mesh(2)
    model = tpembed.parallelize(with_lora(new_model()), mesh)
    with pytest.raises(NotImplementedError, match=r"use tpembed\.integrations\.accelerate\.Accelerator"):
        forget_accelerate()
        accelerate.Accelerator().prepare(model)
    with pytest.raises(NotImplementedError, match=r"tpembed\.integrations\.transformers\.Trainer"):
        transformers.Trainer(model, arguments(folder), train_dataset=samples()).train()
    assert Trainer(model, arguments(folder), eval_dataset=samples(4)).evaluate()["eval_loss"] > 0


@pytest.mark.ranks
def test_the_stock_classes_refuse_a_sharded_model_and_name_ours(tmp_path):
    pytest.importorskip("peft")
    run_ranks(use_stock_classes, 2, args=[tmp_path])


def use_a_hand_built_model():
    model = Bigrams(tpembed.init_mesh(2))
    forget_accelerate()
    try:
        accelerate.Accelerator().prepare(model)
    except Exception as error:
        return repr(error)


@pytest.mark.ranks
def test_the_stock_accelerator_refuses_a_model_built_from_the_layers():
    for error in run_ranks(use_a_hand_built_model, 2):
        assert "use tpembed.integrations.accelerate.Accelerator" in str(error)


def train_unequal_copies(folder):
    torch.manual_seed(dist.get_rank())
    model = Bigrams(mesh := tpembed.init_mesh(2))
    model.embedding = torch.nn.Sequential(model.embedding, torch.nn.Linear(8, 8, device=mesh.device_type))
    with pytest.raises(ValueError, match=r"embedding\.1\.weight is replicated, but differs"):
        Trainer(model, arguments(folder), train_dataset=samples(8)).train()


@pytest.mark.ranks
def test_a_hand_built_model_from_different_seeds_is_refused(tmp_path):
    run_ranks(train_unequal_copies, 2, args=[tmp_path])


def test_the_subclasses_add_no_public_method():
    for ours, stock in ((Trainer, transformers.Trainer), (Accelerator, accelerate.Accelerator)):
        added = [name for name in set(dir(ours)) - set(dir(stock)) if not name.startswith("_")]
        assert not [name for name in added if name != "save_frozen_weights"]


def test_private_names_are_where_they_were():
    source = inspect.getsource(transformers.Trainer)
    overridden = [name for name in vars(PrivateOverrides) if re.match("_[a-z]", name)]
    assert overridden
    for name in overridden:
        assert f"def {name}(" in source and f"self.{name}(" in source, name
        ours, theirs = (inspect.signature(getattr(each, name)) for each in (PrivateOverrides, transformers.Trainer))
        assert "**" in str(ours) or len(ours.parameters) == len(theirs.parameters), name
    needed = {"epoch", "epochs_trained", "steps_trained_in_current_epoch"}
    assert needed <= set(inspect.signature(transformers.Trainer._run_epoch).parameters)
    assert "self._loss_shifts_labels =" in source and "self._globalstep_last_logged =" in source


def classifier_step(folder, sharded):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(tiny_model(num_labels=3).config)
    data = [{"input_ids": ids, "labels": int(ids[0]) % 3} for ids in torch.randint(4, VOCAB, (8, 6))]
    whole = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    args = arguments(folder, 2, max_steps=1, save_strategy="no", **{} if sharded else whole)
    if sharded:
        model = tpembed.parallelize(model, tpembed.init_mesh(1))
    trainer = (Trainer if sharded else transformers.Trainer)(model, args, train_dataset=data)
    trainer.train()
    return [trainer.state.log_history[0][name] for name in ("loss", "grad_norm")]


@pytest.mark.ranks
def test_a_classifiers_loss_is_the_mean_over_replicas_and_micro_batches(tmp_path):
    found = run_ranks(classifier_step, 2, args=(tmp_path, True))[0]
    assert found == pytest.approx(classifier_step(tmp_path, False), rel=1e-4)
