"""Files whose names, shapes or class differ from the model's, against transformers' own loading and saving."""

import json
import re
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import tpembed
from support import assert_equal_across_ranks
from support.all_types import NAMED, tiny_model_of
from support.checkpoints import assert_identical, state_of
from support.tiny_models import tiny_model, transformers
from tpembed import checkpoint
from tpembed._cli import main
from tpembed.checkpoint._storage._files import Entry, read_header
from tpembed.checkpoint._storage._stored import Stored
from tpembed.distributed._layout import local
from tpembed.models._loading._unread import Unread
from tpembed.testing import run_ranks

WEIGHTS = "model.safetensors"
EVERYDAY = ["mixtral", "gpt_oss", "gemma3"]
OTHERS = [*(each for each in NAMED if each not in EVERYDAY), "lfm2_moe", "nemotron_h", "gpt_neox", "phi3"]


def saved(model_type, folder):
    (model := tiny_model_of(model_type)).save_pretrained(folder)
    return model


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def round_trip(folder, kind, tp):
    mesh, read = tpembed.init_mesh(tp, dp_shard=dist.get_world_size() // tp), []
    copy_to = Entry.copy_to
    with patch.object(Entry, "copy_to", lambda *args: read.append(args[1].numel()) or copy_to(*args)):
        model = tpembed.from_pretrained(folder / "in", mesh, model_class=kind)
    state = model.state_dict(keep_vars=True).values()
    # Beside its slices, a rank reads a row of each tensor to compare with its peers'.
    assert sum(read) <= sum(local(each).numel() + 2 * max(each.shape, default=1) for each in state)
    checkpoint.export_hf(folder / "out", tpembed.data_parallel(model, mesh))
    checkpoint.save(folder / "checkpoint", model)
    return state_of(model)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("model_type", "ranks"),
    [
        *((each, 2) for each in EVERYDAY),
        *(pytest.param(each, 2, marks=pytest.mark.slow) for each in OTHERS),
        *(pytest.param(each, 4, marks=pytest.mark.slow) for each in ("qwen3_moe", "qwen2_vl")),
    ],
)
def test_reads_and_writes_what_save_pretrained_does(tmp_path, model_type, ranks):
    model = saved(model_type, tmp_path / "in")
    for state in run_ranks(round_trip, ranks, args=[tmp_path, type(model), 2]):
        assert_identical(state, dict(model.state_dict()))
    type(model).from_pretrained(tmp_path / "in").save_pretrained(tmp_path / "again")
    assert_identical(load_file(tmp_path / "out" / WEIGHTS), load_file(tmp_path / "again" / WEIGHTS))
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported")]) == 0
    assert_identical(load_file(tmp_path / "exported" / WEIGHTS), load_file(tmp_path / "in" / WEIGHTS))


def test_any_part_of_a_rearranged_tensor(tmp_path):
    tensors = {name: torch.randn(4, 6) for name in "abc"}
    save_file(tensors, tmp_path / WEIGHTS)
    unread = [Unread(Stored.in_one_piece(name, read_header(tmp_path / WEIGHTS)[0][name])) for name in "abc"]
    for rearrange in [
        lambda a, b, c: torch.cat((torch.stack((a, b)), torch.stack((c, a))), 1).transpose(1, 2).contiguous(),
        lambda a, b, c: torch.stack((a, b, c), -1).chunk(2, 1)[1].unbind(0)[2],
        lambda a, b, c: a.reshape(2, 2, 6).transpose(0, 1).reshape(3, 8)[1:, :-1],
        lambda a, b, c: torch.cat((b.split([1, 3])[0].squeeze(), c.new_zeros(3))),
    ]:
        expected, stored = rearrange(*tensors.values()), rearrange(*unread).stored
        assert_identical(stored.whole(), expected)
        inner = expected[(slice(1, None),) * expected.ndim]
        assert_identical(stored.part([1] * inner.ndim, inner.shape, torch.float32), inner)
    with pytest.raises(NotImplementedError, match=r"aten\.mul"):
        unread[0] * 2


def test_stacked_files_stay_stacked_and_damaged_ones_are_refused(tmp_path):
    model = saved("qwen3_moe", source := tmp_path / "in")
    weights, expert = load_file(source / WEIGHTS), "model.layers.0.mlp.experts.2.up_proj.weight"
    for damaged, message in [
        ({key: value for key, value in weights.items() if key != expert}, "does not fit together"),
        ({key: value for key, value in weights.items() if ".experts.3." not in key}, r"has shape \(3, "),
        (weights | {expert: weights[expert][1:]}, f"{expert} does not fit"),
        (weights | {key: value.clone() for key, value in model.state_dict().items()}, "are both the model's"),
    ]:
        save_file(damaged, source / WEIGHTS)
        with pytest.raises(ValueError, match=message):
            tpembed.from_pretrained(source)
    model.save_pretrained(source, save_original_format=False)
    checkpoint.export_hf(tmp_path / "out", tpembed.from_pretrained(source))
    assert_identical(load_file(tmp_path / "out" / WEIGHTS), dict(model.state_dict()))


def test_an_export_in_another_dtype_spares_what_transformers_keeps_in_fp32(tmp_path):
    saved("deepseek_v3", source := tmp_path / "in")
    checkpoint.export_hf(tmp_path / "out", tpembed.from_pretrained(source), dtype=torch.bfloat16)
    transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).save_pretrained(tmp_path / "theirs")
    assert_identical(ours := load_file(tmp_path / "out" / WEIGHTS), load_file(tmp_path / "theirs" / WEIGHTS))
    assert {each.dtype for each in ours.values()} == {torch.bfloat16, torch.float32}


@pytest.mark.parametrize(
    ("model_type", "auto"),
    [
        ("mistral3", "AutoModelForImageTextToText"),
        ("qwen3_5", "AutoModelForCausalLM"),
        pytest.param("llama4", "AutoModelForCausalLM", marks=pytest.mark.slow),
    ],
)
def test_the_default_class_for_a_vision_language_folder(tmp_path, model_type, auto):
    saved(model_type, tmp_path / "in")
    ours, theirs = (
        tpembed.from_pretrained(tmp_path / "in"),
        getattr(transformers, auto).from_pretrained(tmp_path / "in"),
    )
    assert isinstance(ours, type(theirs))
    assert_identical(state_of(ours), dict(theirs.state_dict()))
    checkpoint.export_hf(tmp_path / "out", ours)
    assert_identical(dict(type(theirs).from_pretrained(tmp_path / "out").state_dict()), dict(theirs.state_dict()))


def classifier(folder):
    mesh = tpembed.init_mesh()
    torch.manual_seed(dist.get_rank())
    kind = transformers.AutoModelForSequenceClassification
    model = tpembed.from_pretrained(folder / "in", mesh, model_class=kind, num_labels=3, pad_token_id=0)
    assert_equal_across_ranks(model.score.weight)
    checkpoint.export_hf(folder / "out", model)
    again = tpembed.from_pretrained(folder / "out", mesh, model_class=kind)
    assert_identical(state_of(again), state_of(model))
    return model(torch.arange(1, 9, device=mesh.device_type)[None]).logits.detach().cpu()


@pytest.mark.ranks
def test_a_classifier_from_a_language_models_folder(tmp_path):
    (source := tiny_model(tie_word_embeddings=False)).save_pretrained(tmp_path / "in")
    logits = run_ranks(classifier, 2, args=[tmp_path])[0]
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert_identical(stock.model.state_dict(), source.model.state_dict())
    assert stock.score.weight.std().item() == pytest.approx(stock.config.initializer_range, rel=0.3)
    torch.testing.assert_close(logits, stock(torch.arange(1, 9)[None]).logits, rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match=r"it lacks lm_head\.weight$"):
        tpembed.from_pretrained(tmp_path / "out", model_class=transformers.LlamaForCausalLM)
    with pytest.raises(ValueError, match="GPT2Model, which does not take a LlamaConfig"):
        tpembed.from_pretrained(tmp_path / "in", model_class=transformers.GPT2Model)
    with pytest.raises(TypeError, match="model_class must be"):
        tpembed.from_pretrained(tmp_path / "in", model_class="LlamaModel")


def to_fp8(weights, block):
    for key in [key for key in weights if key.endswith("proj.weight")]:
        grid = [-(-size // step) for size, step in zip(weights[key].shape, block, strict=True)] if block else ()
        weights[key], weights[f"{key}_scale_inv"] = (
            torch.randn(weights[key].shape).to(torch.float8_e4m3fn),
            torch.rand(grid),
        )
    return weights


def quantized_folder(model_type, folder, quantize, **settings):
    tiny_model_of(model_type).bfloat16().save_pretrained(folder)
    save_file(quantize(load_file(folder / WEIGHTS)), folder / WEIGHTS, {"format": "pt"})
    edit(folder / "config.json", quantization_config=settings)


def loaded(folder):
    model = tpembed.from_pretrained(folder, tpembed.init_mesh())
    checkpoint.export_hf(folder / "out", model)
    return state_of(model)


def to_mxfp4(weights):
    for key in [key for key in weights if re.search(r"experts\.\w+_proj$", key)]:
        experts, inputs, outputs = weights.pop(key).shape
        weights[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.randint(120, 130, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return weights


@pytest.mark.ranks
@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_quantized_weights_are_read_as_transformers_dequantizes_them(tmp_path, method):
    pytest.importorskip("accelerate")
    if method == "fp8":
        quantized_folder(
            "qwen3_moe", tmp_path, lambda each: to_fp8(each, (8, 16)), quant_method=method, weight_block_size=[8, 16]
        )
        settings = transformers.FineGrainedFP8Config(weight_block_size=(8, 16), dequantize=True)
    else:
        with patch.dict("support.all_types._CHANGES", gpt_oss={"intermediate_size": 64}):
            quantized_folder("gpt_oss", tmp_path, to_mxfp4, quant_method=method)
        settings = transformers.Mxfp4Config(dequantize=True)
    stock = transformers.AutoModelForCausalLM.from_pretrained
    expected = dict((theirs := stock(tmp_path, quantization_config=settings, dtype=torch.bfloat16)).state_dict())
    assert_identical(run_ranks(loaded, 2, args=[tmp_path])[1], expected)
    checkpoint.export_hf(tmp_path / "theirs", theirs)
    for export in ("out", "theirs"):
        assert_identical(dict(stock(tmp_path / export).state_dict()), expected)


@pytest.mark.parametrize("block", [(5, 7), None])
def test_fp8_with_short_last_blocks_or_one_scale(tmp_path, block):
    quantized_folder("llama", tmp_path, lambda each: to_fp8(each, block), quant_method="fp8", weight_block_size=block)
    weights, key = load_file(tmp_path / WEIGHTS), "model.layers.0.mlp.up_proj.weight"
    scales = weights[f"{key}_scale_inv"]
    scales = torch.kron(scales, torch.ones(block))[:48, :32] if block else scales
    assert_identical(state_of(tpembed.from_pretrained(tmp_path, dtype="float32"))[key], weights[key].float() * scales)


def test_other_quantized_weights_are_refused_by_name(tmp_path):
    quantized_folder("llama", tmp_path, lambda each: to_fp8(each, (8, 8)), quant_method="fp8", weight_block_size=[4, 4])
    with pytest.raises(NotImplementedError, match=r"cannot read model\.layers\.0.*in blocks of \[4, 4\]"):
        tpembed.from_pretrained(tmp_path)
    weights = load_file(tmp_path / WEIGHTS)
    save_file({key: value for key, value in weights.items() if "scale" not in key}, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=r"is quantized, but there is no model\..*weight_scale_inv"):
        tpembed.from_pretrained(tmp_path)
    edit(tmp_path / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(NotImplementedError, match="quantized with gptq"):
        tpembed.from_pretrained(tmp_path)
