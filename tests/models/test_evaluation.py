"""Evaluation builds the logits only for those who read them, and a model without logits says so."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import tpembed
from support import seeded_mesh
from support.stacks import accelerate, forget_accelerate, samples
from support.tiny_models import VOCAB, batch, tiny_model, transformers
from tpembed.integrations.transformers import Trainer
from tpembed.testing import run_ranks

close = torch.testing.assert_close


class Watch(TorchDispatchMode):
    """Notes whether logits were built for a batch of 12 positions, and whether the head's weight was copied."""

    built = copied = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if type(out) is torch.Tensor:
            self.built |= out.shape[1:] == (12, VOCAB)
            self.copied |= out.shape == (VOCAB, 32)
        return out


def pair(family="llama", mesh=None, device="cpu", **options):
    dense = tiny_model(family, num_hidden_layers=1).to(device).eval()
    return tpembed.parallelize(copy.deepcopy(dense), mesh, **options), dense


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite", "gpt2", "opt"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_logits_are_built_at_first_use_from_what_the_call_saw(family, mode):
    (model, dense), inputs = pair(family), batch("cpu")
    with mode():
        expected = dense(**inputs)
        with Watch() as watch:
            output = model(**inputs, output_hidden_states=True)
            close((output.loss, output[0], output["loss"], *output[:1]), (expected.loss,) * 4)
        assert not watch.built and isinstance(output, type(expected))
        output.hidden_states[-1].zero_()
        model(**batch("cpu"))
    for parameter in model.parameters():
        parameter.data.zero_()
    with Watch() as watch, torch.autocast("cpu", torch.bfloat16):
        logits = output.logits
    assert watch.built and type(logits) is torch.Tensor and logits is output[1] is output["logits"]
    close(logits, expected.logits)


def test_the_paddings_logits_are_right_too():
    (model, dense), ids = pair(), torch.randint(VOCAB, (4, 64))
    mask = torch.arange(64) < torch.tensor([[64], [3], [9], [20]])
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    with torch.no_grad():
        close(model(**inputs, use_cache=False).logits, dense(**inputs).logits)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def stand_in(output):
    return dict(output.items())["logits"]


def edited_in_place(output):
    stand_in(output).mul_(2)
    return output.logits / 2


READERS = {
    "slice": lambda output: output[:2][1],
    "tuple": lambda output: output.to_tuple()[1],
    "dict": lambda output: dict(output)["logits"],
    "pickle": lambda output: pickle.loads(pickle.dumps(output)).logits,
    "deepcopy": lambda output: copy.deepcopy(output).logits,
    "tree": lambda output: tree_map(lambda each: each.cpu() if torch.is_tensor(each) else each, output).logits,
    "compiled function": lambda output: torch.compile(lambda each: each.logits * 1, backend="eager")(output),
    "item: compiled function": lambda output: torch.compile(lambda each: each * 1, backend="eager")(stand_in(output)),
    "item: get": lambda output: output.get("logits").clone(),
    "item: cat": lambda output: torch.cat([tree_leaves(output)[1]]),
    "item: numpy": lambda output: torch.from_numpy(stand_in(output).numpy()),
    "item: list": lambda output: torch.tensor(stand_in(output).tolist()),
    "item: save": lambda output: saved_and_loaded(stand_in(output)),
    "item: deepcopy": lambda output: copy.deepcopy(stand_in(output)),
    "item: in place": edited_in_place,
}


def test_every_way_to_read_the_logits():
    (model, dense), inputs = pair(), batch("cpu")
    with torch.no_grad():
        expected = dense(**inputs).logits
        for name, read in READERS.items():
            close(read(model(**inputs)), expected, msg=lambda text, name=name: f"{name}: {text}")
        close(model(**inputs, return_dict=False)[1], expected)
        close(model(inputs["input_ids"][:1], labels=inputs["labels"][:1]).logits, expected[:1])
        close(torch.compile(model, backend="eager", fullgraph=True)(**inputs).logits, expected)
        output = model(**inputs)
    with torch.inference_mode():
        assert not output.logits.is_inference()
    assert type(pickle.loads(pickle.dumps(output))) is type(dense(**inputs))
    gradients = [torch.autograd.grad(each(**inputs).logits.sum(), each.lm_head.weight) for each in (model, dense)]
    close(*gradients, rtol=1e-4, atol=1e-4)


def test_accelerates_conversion_to_fp32_leaves_them_deferred():
    (model, dense), inputs = pair(), batch("cpu")
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = accelerate.utils.convert_to_fp32(dense(**inputs))
        with Watch() as watch:
            output = accelerate.utils.convert_to_fp32(model(**inputs))
    assert not watch.built and output.logits.dtype == torch.float32
    close((output.loss, output.logits), (expected.loss, expected.logits), rtol=0.02, atol=0.02)


def one_rank_reads(dp_shard):
    mesh, device = seeded_mesh(2, dp_shard=dp_shard)
    (model, dense), inputs, seen = pair("gemma2", mesh, device), batch(device), []
    tpembed.data_parallel(model, mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    # One replica has too few tokens to defer its logits.
    inputs = {name: value[: 1 if tpembed.data_rank(mesh)[0] else 4] for name, value in inputs.items()}
    with torch.no_grad():
        expected = dense(**inputs)
        with Watch() as watch:
            outputs = [model(**inputs)]
        assert watch.built == (len(inputs["labels"]) == 1)
        if dist.get_rank() == 0:
            hook = model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits.shape))
        outputs.append(model(**inputs))
        if dist.get_rank() == 0:
            hook.remove()
    model.train()(**inputs).loss.backward()
    optimizer.step()
    for output in outputs:
        close(output.loss, expected.loss)
        if dist.get_rank() == 0:
            close(output.logits, expected.logits)
            assert seen == [expected.logits.shape]


@pytest.mark.ranks
@pytest.mark.parametrize("dp_shard", [1, 2])
def test_one_rank_reads_them_after_a_step_or_hooks_the_head(dp_shard):
    run_ranks(partial(one_rank_reads, dp_shard), 2 * dp_shard)


def head_in_its_own_fsdp_group():
    mesh, device = seeded_mesh(1, dp_shard=2)
    dense, inputs = tiny_model(num_hidden_layers=1, tie_word_embeddings=False).to(device).eval(), batch(device)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    for module in (model.lm_head, model):
        fully_shard(module, mesh=mesh["dp_shard"], mp_policy=MixedPrecisionPolicy(param_dtype=torch.float32))
    with torch.no_grad():
        with Watch() as watch:
            output = model(**inputs)
        assert not watch.built
        close(output.logits, dense(**inputs).logits)


@pytest.mark.ranks
def test_a_head_that_fsdp_gathers_only_for_its_own_call():
    run_ranks(head_in_its_own_fsdp_group, 2)


@pytest.mark.gpu
def test_on_a_side_stream_and_in_a_graph():
    (model, dense), inputs = pair(device="cuda"), batch("cuda")
    with torch.no_grad():
        expected, output, stream = dense(**inputs).logits, model(**inputs), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            close(output.logits, expected)
        static, graph = {name: torch.zeros_like(value) for name, value in inputs.items()}, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = model(**static)
        graph.replay()
        assert not torch.allclose(output.logits, expected)
        static["input_ids"].copy_(inputs["input_ids"])
        graph.replay()
        close(output.logits, expected, rtol=1e-4, atol=1e-4)


class ReadsLogits(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        output = model(**inputs)
        assert output.logits.shape[-1] == VOCAB
        return (output.loss, output) if return_outputs else output.loss


def trainer_evaluates(folder):
    import peft

    mesh, device = seeded_mesh()
    data, seen = samples(4), []
    inputs = {name: torch.stack([row[name] for row in data]).to(device) for name in data[0]}

    def evaluate(kind=Trainer, change=lambda model: model, metrics=None, **options):
        forget_accelerate()
        torch.manual_seed(0)
        dense = change(tiny_model(num_hidden_layers=1).to(device)).eval()
        model = tpembed.parallelize(copy.deepcopy(dense), mesh)
        args = transformers.TrainingArguments(str(folder), disable_tqdm=True, use_cpu=device == "cpu", **options)
        trainer = kind(model, args, eval_dataset=data, compute_metrics=metrics)
        trainer.evaluate()
        with Watch() as watch:
            loss = trainer.evaluate()["eval_loss"]
        assert loss == pytest.approx(dense(**inputs).loss.item(), rel=0.01 if options.get("bf16") else 1e-5)
        return watch.built, watch.copied and not options.get("bf16")

    def hooked(model):
        if dist.get_rank() == 0:
            model.register_forward_hook(lambda _, __, output: seen.append(output.logits.sum()))
        return model

    def with_lora(model):
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))

    assert evaluate() == evaluate(change=with_lora) == (False, False)
    assert evaluate(metrics=lambda _: {}, prediction_loss_only=True) == (False, False)
    # One sample is too few to defer.
    assert evaluate(per_device_eval_batch_size=1, bf16=True) == (False, False)
    assert evaluate(metrics=lambda predictions: seen.append(predictions.predictions) or {}) == (True, False)
    assert seen.pop().shape == (4, 12, VOCAB)
    assert evaluate(ReadsLogits)[0]
    assert evaluate(change=hooked)[0] == (dist.get_rank() == 0)
    forget_accelerate()


@pytest.mark.ranks
def test_the_trainer_builds_logits_only_if_something_reads_them(tmp_path):
    pytest.importorskip("peft")
    run_ranks(partial(trainer_evaluates, tmp_path), 2)


@pytest.mark.parametrize(
    ("family", "compiled"), [("llama", False), ("gpt2", False), pytest.param("llama", True, marks=pytest.mark.slow)]
)
def test_without_logits_no_other_field_takes_their_place(family, compiled):
    (model, dense), inputs = pair(family), {**batch("cpu"), "output_hidden_states": True, "use_cache": False}
    model.train()
    if compiled:
        # transformers installs its hooks for the hidden states under a lock, which cannot be traced.
        model(**inputs)
        torch.compiler.reset()
        model.compile(backend="eager", fullgraph=True)
    output, expected = model(**inputs), dense(**inputs)
    assert output.logits is None and "logits" not in output and isinstance(output, type(expected))
    with pytest.raises(RuntimeError, match='logits="always"'):
        output[1]
    with pytest.raises(KeyError, match='logits="always"'):
        output["logits"]
    for each in (output, output.to_tuple(), model(**inputs, return_dict=False)):
        each = accelerate.utils.convert_to_fp32(each)
        loss, logits = each[:2]
        close((loss, each[2], each[-1]), (expected.loss, expected.hidden_states, expected.hidden_states))
        for use in (lambda x: x.shape, lambda x: x[:, :-1], lambda x: x / 2, lambda x: torch.softmax(x, -1)):
            with pytest.raises((RuntimeError, AttributeError), match='logits="always"'):
                use(logits)


def test_reading_absent_logits_says_why_once(caplog):
    from tpembed.models._outputs import _explain_once

    _explain_once.cache_clear()
    output = accelerate.utils.convert_to_fp32(pair("llama")[0].train()(**batch("cpu")))
    assert output.loss.isfinite() and len(output.to_tuple()) > 1 and not caplog.text
    assert output.logits is None and output.logits is None
    assert caplog.text.count('logits="always"') == 1
