"""What must hold after each of the manual's samples. A check runs in the ranks, and takes the sample's variables."""

import inspect
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import tpembed
from support import DenseMLP, assert_same_gradients, dense_loss, relative_error, whole
from support.tiny_models import transformers

PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
BF16_ERROR = 0.05
CHECKS = {}


def after(page, heading):
    """Registers the check of a page's sample under this heading. Its parameters name variables of the sample."""

    def register(check):
        CHECKS[page, heading] = lambda names: check(*(names[name] for name in inspect.signature(check).parameters))
        return check

    return register


def stock(mesh, name=PRETRAINED):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(mesh.device_type)


def stock_with_gradients(config, micro_batches):
    """The model that a sample builds from `config`, after one batch that has the tokens of all the micro-batches."""
    torch.manual_seed(0)
    dense = transformers.AutoModelForCausalLM.from_config(config).to(micro_batches[0].device)
    logits = torch.cat([dense(ids).logits[0, :-1] for ids in micro_batches])
    F.cross_entropy(logits, torch.cat([ids[0, 1:] for ids in micro_batches])).backward()
    return dense


def flat_gradient(model):
    return torch.cat([whole(parameter.grad).flatten() for parameter in model.parameters()])


def assert_learned(mesh, weights):
    """These weights predict the samples' data, which counts upwards, better than the pretrained ones."""
    ids, dense = torch.arange(64, device=mesh.device_type).view(4, 16), stock(mesh)
    before = dense(ids, labels=ids).loss
    dense.load_state_dict(weights)
    assert dense(ids, labels=ids).loss < before


@after("README.md", "tpembed")
def the_model_is_sharded(model):
    weight = model.lm_head.weight
    assert weight.to_local().numel() < weight.numel()
    assert torch.equal(whole(weight), stock(weight.device_mesh).lm_head.weight)


@after("docs/fine-tuning.md", "Fine-tune a model")
def the_export_has_learned_the_text(model, mesh, rows):
    exported, rows = stock(mesh, "fine-tuned"), rows.to(mesh.device_type)
    torch.testing.assert_close(exported.state_dict(), tpembed.full_state_dict(model), check_device=False)
    assert exported(rows, labels=rows).loss < stock(mesh)(rows, labels=rows).loss


@after("docs/fine-tuning.md", "Evaluating and generating")
def the_trained_model_is_evaluated_and_continues_the_prompt(mesh, ids, loss, tokens):
    assert relative_error(loss, stock(mesh, "fine-tuned")(ids, labels=ids).loss) < BF16_ERROR
    assert tokens.shape[1] > 4 and torch.equal(tokens[0, :4], ids[0, :4])


@after("docs/post-training.md", "Writing your own loss")
def statistics_and_gradients_match(model, mesh, ids, advantages, found):
    dense = stock(mesh)
    predicted = torch.distributions.Categorical(logits=dense(ids[:, :-1]).logits / 0.7)
    log_probs, entropy = predicted.log_prob(ids[:, 1:]), predicted.entropy()
    torch.testing.assert_close((found.log_probs, found.entropy), (log_probs, entropy))
    (-(advantages * log_probs + 0.01 * entropy).mean()).backward()
    assert_same_gradients(model, dense, rtol=1e-3, atol=1e-5)


@after("docs/post-training.md", "Distilling from a teacher")
def only_the_student_learns_from_the_divergence(student, teacher, x, teacher_x, loss):
    ours, theirs = student(x).log_softmax(-1), teacher(teacher_x).log_softmax(-1)
    torch.testing.assert_close(loss, F.kl_div(ours, theirs, reduction="batchmean", log_target=True))
    assert whole(student.weight.grad).any() and teacher.weight.grad is None


@after("README.md", "A training step")
@after("docs/fine-tuning.md", "fp16")
def clipped_gradients_match_in_16_bits(model, mesh, ids):
    dense = stock(mesh)
    dense(ids, labels=ids).loss.backward()
    torch.nn.utils.clip_grad_norm_(dense.parameters(), 1.0)
    assert relative_error(flat_gradient(model), flat_gradient(dense)) < 2 * BF16_ERROR
    assert not torch.equal(whole(model.lm_head.weight), dense.lm_head.weight)


@after("docs/own-models.md", "Building from layers")
def layers_match(embedding, mlp, ids):
    table = whole(embedding.weight).double().requires_grad_()
    dense = DenseMLP(64, 256, device=ids.device, dtype=torch.float64)
    dense.load_state_dict(tpembed.full_state_dict(mlp))
    dense_loss(dense(table[ids[:, :-1]]), table, ids[:, 1:]).backward()
    assert relative_error(embedding.weight.grad, table.grad) < 1e-4
    assert relative_error(flat_gradient(mlp), flat_gradient(dense)) < 1e-4


@after("docs/fine-tuning.md", "Accumulating gradients")
def micro_batches_count_as_one(model, config, micro_batches):
    dense = stock_with_gradients(config, micro_batches)
    torch.nn.utils.clip_grad_norm_(dense.parameters(), 1.0)
    assert_same_gradients(model, dense, rtol=1e-3, atol=1e-5)


@after("docs/fp8.md", "Matmuls in fp8")
def output_is_rounded_to_fp8(mlp, x, y):
    dense = DenseMLP(256, 1024, device=x.device, dtype=torch.float64)
    dense.load_state_dict(tpembed.full_state_dict(mlp))
    assert 0.01 < relative_error(y, dense(x.double())) < 0.15


@after("docs/own-models.md", "Build your own model")
def own_model_matches(model, mesh, Model):
    dense, ids = Model().to(mesh.device_type), torch.arange(16, device=mesh.device_type)
    dense.load_state_dict(tpembed.full_state_dict(model))
    assert isinstance(model.ffns[1], tpembed.SwiGLUMLP)
    torch.testing.assert_close(model(ids), dense(ids))


@after("docs/fine-tuning.md", "FSDP2")
def weights_are_sharded_both_ways(model, mesh):
    ids = torch.arange(16, device=mesh.device_type)[None]
    assert relative_error(model(input_ids=ids, labels=ids).loss, stock(mesh)(ids, labels=ids).loss) < BF16_ERROR
    weight = model.model.layers[0].self_attn.q_proj.weight
    assert 4 * weight.to_local().numel() == weight.numel()


@after("docs/fine-tuning.md", "LoRA")
def plain_peft_loads_the_adapter(model, mesh, ids, peft):
    dist.barrier()
    dense = peft.PeftModel.from_pretrained(stock(mesh), "adapter")
    assert all(weight.any() for name, weight in dense.named_parameters() if "lora_B" in name)
    torch.testing.assert_close(model(input_ids=ids, labels=ids).loss, dense(ids, labels=ids).loss)


@after("docs/integrations.md", "Accelerate")
def accelerate_trains(model, accelerator):
    assert_learned(accelerator.mesh, tpembed.full_state_dict(model))


@after("docs/integrations.md", "Use Trainer, Accelerate or DeepSpeed")
def trainer_saves_a_trained_model(mesh):
    assert_learned(mesh, stock(mesh, "run").state_dict())


@after("docs/integrations.md", "DeepSpeed")
def engine_steps_on_one_batch(engine, config, micro_batches):
    norm = flat_gradient(stock_with_gradients(config, micro_batches)).norm()
    assert engine.global_steps == 1 and abs(engine.get_global_grad_norm() / norm - 1) < BF16_ERROR


@after("docs/integrations.md", "DeepSpeed under Accelerate")
def plugin_trains(engine, mesh):
    assert engine.global_steps == 2
    assert_learned(mesh, tpembed.full_state_dict(engine.module))


@after("docs/resuming.md", "Save and resume")
def a_second_run_resumes(model, __sample__):
    assert sorted(path.name for path in Path("run").iterdir()) == ["step-00000008", "step-00000012"]
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree("run/step-00000012")
    dist.barrier()
    exec(__sample__, again := {})
    assert again["done"] == 8
    torch.testing.assert_close(tpembed.full_state_dict(again["model"]), tpembed.full_state_dict(model))


@after("docs/checkpoints.md", "Format")
def the_recipe_reads_the_run(model, read_weights):
    torch.testing.assert_close(read_weights(tpembed.checkpoint.latest("run")), tpembed.full_state_dict(model))


@after("docs/troubleshooting.md", "Find out what went wrong")
def different_batches_are_reported(model, mesh, ids):
    with tpembed.check_ranks(model, mesh), pytest.raises(ValueError, match="disagree on the inputs of the model"):
        model(ids + dist.get_rank())


def ragged_rows(embedding, ids):
    return embedding.weight[ids] + embedding.position_weight[[0, 1, 2, 3, 4, 40, 17]]


@after("docs/large-tables.md", "Ragged batches")
def rows_have_their_positions(embedding, ids, rows):
    assert torch.equal(rows, ragged_rows(embedding, ids))


@after("docs/large-tables.md", "One CUDA graph for every batch")
def the_replay_sees_the_new_batch(embedding, ids, rows):
    assert torch.equal(rows[:7], ragged_rows(embedding, ids[:7])) and not rows[7:].any()


@after("docs/large-tables.md", "Quantized tables")
def rows_are_decoded(weight, rows):
    assert rows.dtype == torch.bfloat16 and relative_error(rows, weight[[3, 999]]) < 0.02


@after("docs/large-tables.md", "Train a large table")
def keys_take_rows_in_order(table):
    assert table.row_keys[:3].tolist() == [2**62, 17, -1]
    assert table.weight.grad.to_dense()[:3, 0].tolist() == [2, 1, 0]
