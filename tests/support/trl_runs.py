"""Short runs of TRL's trainers and of tpembed's, on the same tiny models and data."""

import random
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tpembed
from support.all_types import tiny_model_of
from support.stacks import forget_accelerate
from support.tiny_models import VOCAB, tiny_model, transformers
from support.word_tokenizer import WORDS, word_tokenizer

trl = pytest.importorskip("trl")
SAMPLING = ("GRPO", "RLOO", "Distillation")


def save_models(folder):
    """A policy, another like it, and two teachers that differ from it in width and in what they do to their logits."""
    torch.manual_seed(0)
    families = {"policy": "llama", "other": "llama", "gemma2": "gemma2", "granite": "granite"}
    for name, family in families.items():
        layers = {"num_hidden_layers": 1, "hidden_size": 32 if family == "llama" else 48}
        tiny_model(family, **layers).save_pretrained(Path(folder, name))
        word_tokenizer().save_pretrained(Path(folder, name))
    # Types whose parts, and whose scale or cap on the logits, are found by trial.
    for name, changes in {
        "cohere2": {},
        "gemma4_text": {"final_logit_softcapping": 1.5},
        "qwen3_moe": {},
        "qwen3_5": {},
    }.items():
        tiny_model_of(name, **changes).save_pretrained(Path(folder, name))
        word_tokenizer().save_pretrained(Path(folder, name))


def dataset(kind, count):
    import datasets

    rng = random.Random(count)

    def text():
        return " " + " ".join(rng.choices(WORDS[6:], k=rng.randint(1, 6)))

    def row(number):
        if kind == "SFT":
            return {"messages": [{"role": role, "content": text()} for role in ("user", "assistant")]}
        if kind == "DPO":
            return {"prompt": text(), "chosen": text(), "rejected": text()}
        if kind == "KTO":
            return {"prompt": text(), "completion": text(), "label": number % 3 != 0}
        return {"prompt": text(), "teacher_id": "ab"[number % 3 == 0]}

    return datasets.Dataset.from_list([row(number) for number in range(count)])


def reward(completion_ids, log_metric, **_):
    for ids in completion_ids:
        log_metric("first_token", float(ids[0]))
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def with_scripted_completions(base):
    """Replicas draw other tokens than one process does. So they generate, but go on with tokens that all agree on."""

    class Scripted(base):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            result = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            self.first_draw = getattr(self, "first_draw", (result[0] if isinstance(result, tuple) else result))
            # A prompt's place in its group tells its completions apart.
            first, group = self.accelerator.process_index * len(prompt_ids), getattr(self, "num_generations", 1)
            rngs = [random.Random(str([(first + row) % group, ids])) for row, ids in enumerate(prompt_ids)]
            scripted = [[*rng.choices(range(6, VOCAB), k=rng.randint(1, 4)), 2] for rng in rngs]
            return (scripted, *result[1:]) if isinstance(result, tuple) else scripted

    return Scripted


def new_trainer(
    kind, models, output, layout, policy="policy", lora=None, scripted=False, given=(), eval_samples=8, **changes
):
    """`layout` is `(tp, dp_shard)`, or `None` for TRL's own trainer. `given` names further models by their folders."""
    import tpembed.integrations.trl as ours

    forget_accelerate()
    mesh = layout and tpembed.init_mesh(layout[0], dp_shard=layout[1])
    library, replicas = (trl, 1) if layout is None else (ours, tpembed.data_rank(mesh)[1])
    settings = {
        "per_device_train_batch_size": 4 // replicas,
        "per_device_eval_batch_size": 4 // replicas,
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
        "learning_rate": 0.01,
        # A large eps keeps the gradients' scale visible in the weights.
        "adam_epsilon": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
        "disable_tqdm": True,
        "pad_to_multiple_of": None,
        "use_cpu": not torch.cuda.is_available(),
        **({"max_completion_length": 4, "temperature": 0.8} if kind in SAMPLING else {}),
        **({"num_generations": 4} if kind in SAMPLING[:2] else {}),
    }

    def load(name):
        if layout is None:
            return transformers.AutoModelForCausalLM.from_pretrained(Path(models, name))
        return tpembed.from_pretrained(Path(models, name), mesh)

    model, options = load(policy), {"reward_funcs": reward} if kind in SAMPLING[:2] else {}
    for name, folder in dict(given).items():
        # Of several teachers, one goes by its name.
        options[name] = (
            load(folder) if isinstance(folder, str) else {"a": load(folder[0]), "b": f"{models}/{folder[1]}"}
        )
    if lora is not None:
        import peft

        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, r=4)
        torch.manual_seed(1)
        if lora == "config":
            options["peft_config"] = config
        else:
            model = peft.get_peft_model(model, config)
    trainer_class = getattr(library, f"{kind}Trainer")
    if kind == "KTO" and layout is None:
        trainer_class = pairing_in_twos(trainer_class) if scripted else trainer_class
    elif kind in SAMPLING and scripted:
        trainer_class = with_scripted_completions(trainer_class)
    args = getattr(library, f"{kind}Config")(str(output), **{**settings, **changes})
    data = {"train_dataset": dataset(kind, 24), "eval_dataset": dataset(kind, eval_samples)}
    return trainer_class(model=model, args=args, **data, **options)


def pairing_in_twos(base):
    """KTO mismatches prompts and completions within a device's batch, which for two replicas is half as large."""

    class InTwos(base):
        def _prepare_dataset(self, dataset, processing_class, args, name):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(args, "per_device_train_batch_size", 2)
                return super()._prepare_dataset(dataset, processing_class, args, name)

    return InTwos


class WholeVocabulary(TorchDispatchMode):
    """The operations that make a floating-point tensor as wide as the vocabulary, as a gathered head or logits are."""

    def __init__(self):
        super().__init__()
        self.seen, self.paused = set(), False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for each in () if self.paused else tree_leaves(result):
            # Gathered shards are padded to one length before they are cut.
            is_plain = type(each) is torch.Tensor and each.is_floating_point() and each.ndim > 1
            if is_plain and {VOCAB, VOCAB + 1} & set(each.shape):
                self.seen.add(f"{operator} {tuple(each.shape)}")
        return result

    @contextmanager
    def watching(self, trainer):
        """Sampling a token needs its whole row of logits, so `generate` is left out."""
        generate = getattr(trainer, "_generate_single_turn", None)

        def unwatched(*args, **kwargs):
            self.paused = True
            result = generate(*args, **kwargs)
            self.paused = False
            return result

        trainer._generate_single_turn = unwatched
        with self:
            yield


def figures(logs):
    """Without those that depend on the clock or on counting operations."""
    timed = ("time", "second", "flos", "mfu")
    return {name: value for name, value in logs.items() if value is not None and not any(w in name for w in timed)}


def results(trainer, sharded):
    state = tpembed.full_state_dict(trainer.model) if sharded else trainer.model.state_dict()
    return {
        "logs": [figures(logs) for logs in trainer.state.log_history if "train_loss" not in logs],
        "weights": {name: value.cpu() for name, value in state.items()},
    }


def assert_same_results(actual, expected):
    assert len(actual["logs"]) == len(expected["logs"]) > 1
    for ours, theirs in zip(actual["logs"], expected["logs"], strict=True):
        assert ours == pytest.approx(theirs, rel=2e-4, abs=2e-5)
    torch.testing.assert_close(actual["weights"], expected["weights"], rtol=1e-4, atol=2e-5)
