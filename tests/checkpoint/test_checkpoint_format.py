"""What a checkpoint holds and refuses, in one process, and the format that every release must read."""

import hashlib
import json
import pickle
import shutil
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tpembed
from support import ROOT
from support.checkpoints import SPLIT_PHI3, assert_identical, build, state_of, train
from tpembed import checkpoint
from tpembed._cli import main
from tpembed.testing import run_ranks

MANIFEST = "tpembed-checkpoint.json"
# Written by release 0.1 at TP=2. Never write it again: add a folder for each new version.
VERSION_1 = ROOT / "tests/fixtures/checkpoint_v1"
EXTRA = {
    "step": 2**70,
    "scalars": [None, True, -0.1, float("-inf"), 'caf\xe9 "\n', b"\x00\xff"],
    (1, 2): {3: {4, 5}},
    "milestones": Counter([10, 10, 20]),
    "not a tag": {"tensor": "model/head.weight"},
}


def fixture_model(mesh=None):
    model = nn.ModuleDict(
        {
            "embedding": tpembed.VocabParallelEmbedding(5, 2, mesh=mesh),
            "mlp": tpembed.SwiGLUMLP(2, 3, mesh=mesh, dtype=torch.bfloat16),
            "head": tpembed.VocabParallelLMHead(2, 5, mesh=mesh),
        }
    )
    model.head.weight = model.embedding.weight
    return model, torch.optim.AdamW(tpembed.param_groups(model))


def loads_version_1(sharded):
    model, optimizer = fixture_model(tpembed.init_mesh() if sharded else None)
    extra = checkpoint.load(VERSION_1, model, optimizer)
    assert_identical([extra.pop("tensor"), extra.pop("array")], [torch.tensor([1, 2]), np.array([0.5])])
    assert extra == EXTRA
    assert_identical(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(1)))
    assert [(group["lr"], group["betas"]) for group in optimizer.param_groups] == [(0.25, (0.5, 0.75))] * 2
    state = state_of(model, optimizer)
    for number, (name, parameter) in enumerate(model.named_parameters()):
        weight = torch.arange(parameter.numel(), dtype=parameter.dtype).view(parameter.shape) + 10 * number
        found = [state[name], *(state[f"{name}/{key}"] for key in ("exp_avg", "exp_avg_sq", "step"))]
        assert_identical(found, [weight, -weight, 2 * weight, torch.tensor(3.0)])


@pytest.mark.ranks
def test_version_1_loads():
    loads_version_1(sharded=False)
    run_ranks(loads_version_1, 3, args=[True])


def test_the_documented_format_reads_without_tpembed(tmp_path):
    model, optimizer = fixture_model()
    checkpoint.load(VERSION_1, model, optimizer)
    checkpoint.save(tmp_path, model, optimizer)
    recipe = (ROOT / "docs/checkpoints.md").read_text().split("without tpembed:\n\n```python\n")[1].split("```")[0]
    names = {}
    exec(recipe, names)
    for folder in (VERSION_1, tmp_path):
        assert_identical(names["read_weights"](folder), dict(model.state_dict()))
        for name, record in json.loads((folder / MANIFEST).read_text())["files"].items():
            content = (folder / name).read_bytes()
            assert record == {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
            assert load_file(folder / name) if name.endswith(".safetensors") else json.loads(content)


def test_extra_comes_back_with_its_types(tmp_path):
    dtypes = (torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.complex64)
    tensors = [torch.arange(6).view(2, 3).t().to(dtype) for dtype in dtypes]
    # Then one of each: no dimensions, no elements, several blocks, and an array.
    tensors += [torch.tensor(1.5), torch.empty(0, 3), torch.rand(1100, 10, 100), np.arange(4, dtype=np.uint32)[::-1]]
    checkpoint.save(tmp_path, nn.Identity(), extra=[EXTRA, tensors, np.float32(0.5), float("nan")])
    plain, loaded, half, nan = checkpoint.load(tmp_path, nn.Identity())
    assert repr(plain) == repr(EXTRA) and half == 0.5 and np.isnan(nan)
    assert_identical(loaded[:-1], tensors[:-1])
    assert repr(loaded[-1]) == repr(tensors[-1])


def test_loading_unpickles_nothing(tmp_path):
    model, optimizer = build()
    train(model, optimizer)
    checkpoint.save(tmp_path, model, optimizer, extra=EXTRA)
    unpicklings = []

    def watch(frame, event, function):
        if event == "c_call" and (function in (pickle.load, pickle.loads) or "Unpickler" in function.__qualname__):
            unpicklings.append(function)

    sys.setprofile(watch)
    try:
        checkpoint.load(tmp_path, model, optimizer)
        pickle.loads(pickle.dumps(0))
    finally:
        sys.setprofile(None)
    assert unpicklings == [pickle.loads]


@pytest.mark.slow
def test_no_flipped_bit_in_the_manifest_goes_unnoticed(tmp_path):
    checkpoint.save(tmp_path, model := nn.Linear(2, 2))
    content = (tmp_path / MANIFEST).read_bytes()
    for at in range(len(content)):
        for bit in range(8):
            (tmp_path / MANIFEST).write_bytes(bytes([*content[:at], content[at] ^ 1 << bit, *content[at + 1 :]]))
            with pytest.raises((ValueError, FileNotFoundError), match="tpembed-"):
                checkpoint.load(tmp_path, model)


def nested(depth, wrap=lambda value: [value]):
    return wrap(nested(depth - 1, wrap)) if depth else 0


def edited_copy(source, folder, edit):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    manifest = json.loads((folder / MANIFEST).read_text())
    index = json.loads((folder / manifest["index"]).read_text())
    edit(manifest, index)
    content = json.dumps(index).encode()
    (folder / manifest["index"]).write_bytes(content)
    manifest["files"][manifest["index"]] = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    (folder / MANIFEST).write_text(json.dumps(manifest))


def pieces(index):
    return index["tensors"]["model/embedding.weight"]["pieces"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest, index: manifest.update(version=3), "format version 3.*upgrade tpembed"),
        (lambda manifest, index: manifest["files"].update({"../other": {"bytes": 0, "sha256": ""}}), "is damaged"),
        (lambda manifest, index: pieces(index)[0].update(file="../other"), "file that the manifest does not list"),
        (lambda manifest, index: pieces(index).pop(), "pieces of model/embedding.weight do not cover"),
        (lambda manifest, index: pieces(index)[1].update(offset=[2, 0]), "do not cover it exactly once"),
        (lambda manifest, index: pieces(index)[1].update(file=pieces(index)[0]["file"]), "does not hold the piece"),
        (lambda manifest, index: index["ranks"][0].update(extra={"pickle": "gAQ="}), "unknown type pickle"),
        (lambda manifest, index: index["ranks"][0]["random"].update(cpu=3), "random state"),
        (lambda manifest, index: index["ranks"][0].update(extra=nested(101)), "nested more than 100 deep"),
        (lambda manifest, index: manifest.update(abandons=[[]]), "is damaged"),
        (lambda manifest, index: index.update(optimizers=[{}]), "not a valid index"),
        (lambda manifest, index: index.pop("model"), "not a valid index"),
        (lambda manifest, index: index["optimizer"]["groups"][0].clear(), "not a valid index"),
    ],
)
def test_a_wrong_checkpoint_with_right_checksums_is_refused(tmp_path, edit, message):
    edited_copy(VERSION_1, tmp_path, edit)
    model, optimizer = fixture_model()
    before = state_of(model, optimizer)
    with pytest.raises(ValueError, match=message):
        checkpoint.load(tmp_path, model, optimizer)
    assert_identical(state_of(model, optimizer), before)


def with_its_own_rate(optimizer, name):
    (group,) = optimizer["groups"]
    group["params"].remove(name)
    optimizer["groups"].append({"params": [name], "options": {**group["options"], "lr": 1.0}})


@pytest.mark.parametrize("edit", [with_its_own_rate, lambda optimizer, name: optimizer["state"].pop(name)])
def test_halves_that_trained_differently_load_without_their_optimizer(tmp_path, edit):
    transformers = pytest.importorskip("transformers")
    folder, up = tmp_path / "edited", "model.layers.0.mlp.up_proj.weight"
    edited_copy(SPLIT_PHI3, folder, lambda manifest, index: edit(index["optimizer"], up))
    assert main(["export", str(SPLIT_PHI3), str(tmp_path / "export")]) == 0
    model = tpembed.parallelize(
        transformers.Phi3ForCausalLM(transformers.AutoConfig.from_pretrained(tmp_path / "export"))
    )
    before = state_of(model)
    with pytest.raises(ValueError, match=r"gate_up_proj.*gate_proj"):
        checkpoint.load(folder, model, torch.optim.AdamW(model.parameters()))
    assert_identical(state_of(model), before)
    extra = checkpoint.load(folder, model)
    torch.testing.assert_close(tpembed.full_state_dict(model), extra["saved"])


def test_save_and_load_have_the_same_limits(tmp_path, monkeypatch):
    model, loop = nn.Identity(), []
    loop.append(loop)
    for wrap in (lambda value: [value], lambda value: (value,), lambda value: {0: value}):
        checkpoint.save(tmp_path, model, extra=(deepest := nested(100, wrap)))
        for extra in (wrap(deepest), loop):
            with pytest.raises(ValueError, match="nested more than 100 deep"):
                checkpoint.save(tmp_path, model, extra=extra)
        assert checkpoint.load(tmp_path, model) == deepest
    with pytest.raises(ValueError, match=r"over its limit of 34 MiB.*TPEMBED_MAX_INDEX_MIB"):
        checkpoint.save(tmp_path, model, extra=(large := "x" * (34 << 20)))
    assert checkpoint.load(tmp_path, model) == deepest
    monkeypatch.setenv("TPEMBED_MAX_INDEX_MIB", "35")
    checkpoint.save(tmp_path, model, extra=large)
    assert checkpoint.load(tmp_path, model) == large


def test_json_past_a_limit_is_refused_without_being_read(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    manifest = json.loads((tmp_path / MANIFEST).read_text())
    content = b"[" + b"[]," * 30_000_000 + b"[]]"
    (tmp_path / manifest["index"]).write_bytes(content)
    manifest["files"][manifest["index"]] = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    for text, message in [
        (json.dumps(manifest).encode(), "over its limit of 40 MiB"),
        (content, "limit of 16 MiB"),
        (b"[" * 100_000, "nested more than 100 deep"),
    ]:
        (tmp_path / MANIFEST).write_bytes(text)
        tracemalloc.start()
        try:
            with pytest.raises(ValueError, match=message):
                checkpoint.load(tmp_path, nn.Identity())
            assert tracemalloc.get_traced_memory()[1] < 10 << 20
        finally:
            tracemalloc.stop()


def test_another_model_or_optimizer_is_refused_by_name(tmp_path):
    model, _ = build(tied=False)
    groups = tpembed.param_groups(model, no_decay=lambda name, parameter: parameter.ndim == 1)
    checkpoint.save(tmp_path / "both", model, torch.optim.AdamW(groups))
    checkpoint.save(tmp_path / "alone", model)
    same, other_dtype = build(seed=1, tied=False)[0], build(tied=False)[0]
    other_dtype.calls = torch.tensor(0.0)
    for folder, other, optimizer, message in [
        ("both", build(vocab=6)[0], None, r"embedding.weight has shape \(5, 16\) in the checkpoint, but \(6, 16\)"),
        ("both", build()[0], None, "embedding.weight and head.weight are tied in the model"),
        ("both", same.mlp, None, "it lacks down_proj.bias, .* it also has calls, "),
        ("both", other_dtype, None, "calls is torch.int64 in the checkpoint"),
        ("both", same, torch.optim.SGD(same.parameters()), "state of AdamW, not of SGD"),
        ("both", same, torch.optim.AdamW(same.mlp.parameters()), "other parameters: it also has embedding.weight"),
        ("both", same, torch.optim.AdamW(model.parameters()), "holds all of the optimizer's parameters"),
        ("both", same, torch.optim.AdamW(same.parameters()), "saved with different weight_decay"),
        ("alone", same, torch.optim.AdamW(same.parameters()), "saved without an optimizer"),
    ]:
        before = state_of(other)
        with pytest.raises(ValueError, match=message):
            checkpoint.load(tmp_path / folder, other, optimizer)
        assert_identical(state_of(other), before)
    with pytest.raises(ValueError, match="meta device"):
        checkpoint.load(tmp_path / "alone", same.to("meta"))


class Counting(nn.Linear):
    seen = ()

    def get_extra_state(self):
        return torch.tensor(self.seen)

    def set_extra_state(self, state):
        self.seen = state.tolist()


def test_wrappers_and_extra_state_and_another_float_dtype(tmp_path):
    model = nn.Sequential(Counting(2, 2), nn.Linear(2, 2))
    model[0].seen = [4, 5]
    wrapped = nn.Sequential(torch.compile(model[0], backend="eager"), checkpoint_wrapper(model[1]))
    checkpoint.save(tmp_path, torch.compile(wrapped, backend="eager"), torch.optim.SGD(model.parameters(), lr=0.5))
    other = nn.Sequential(Counting(2, 2), nn.Linear(2, 2)).double()
    checkpoint.load(tmp_path, other, optimizer := torch.optim.SGD(other.parameters()))
    assert_identical(other.state_dict(), model.double().state_dict())
    assert other[0].seen == [4, 5] and optimizer.param_groups[0]["lr"] == 0.5


def other_optimizers_continue(path, optimizers, sharded=True):
    for name, options in optimizers.items():
        results = []
        for seed in range(2):
            model, _ = build(tpembed.init_mesh() if sharded else None, seed)
            optimizer = getattr(torch.optim, name)(tpembed.param_groups(model), **options)
            if seed == 0:
                train(model, optimizer, 2)
            (checkpoint.load if seed else checkpoint.save)(path, model, optimizer)
            results.append((train(model, optimizer, 2), state_of(model, optimizer)))
        assert_identical(*results)


@pytest.mark.ranks
def test_other_optimizers(tmp_path):
    optimizers = {"SGD": {"momentum": 0.9}, "Adagrad": {}, "Adam": {"amsgrad": True}, "Adafactor": {}}
    run_ranks(other_optimizers_continue, 2, args=[tmp_path, optimizers])
    other_optimizers_continue(tmp_path, {"Adafactor": {}}, sharded=False)


def test_optimizer_state_wider_than_its_parameter_is_not_rounded(tmp_path):
    models = [nn.Linear(2, 2, dtype=torch.bfloat16) for _ in range(2)]
    saved, loaded = (torch.optim.NAdam(model.parameters()) for model in models)
    models[0](torch.ones(2, dtype=torch.bfloat16)).sum().backward()
    saved.step()
    checkpoint.save(tmp_path, models[0], saved)
    checkpoint.load(tmp_path, models[1], loaded)
    torch.testing.assert_close(loaded.state_dict()["state"], saved.state_dict()["state"], rtol=0, atol=0)
