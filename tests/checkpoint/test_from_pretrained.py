"""`from_pretrained` gives the model that transformers gives for the same folder and arguments, or an error."""

import json
import shutil
import time
import tracemalloc

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import tpembed
from support.checkpoints import assert_identical, barrier, state_of
from support.hubs import NAME, client_of, save_source, serving
from support.tiny_models import VOCAB, tiny_config, tiny_model, transformers
from tpembed import checkpoint
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._patient import PatientRanks
from tpembed.distributed.agreement._protocol import agree
from tpembed.testing import run_ranks

IDS = torch.arange(24).view(2, 12) * 7 % VOCAB
stock = transformers.AutoModelForCausalLM.from_pretrained


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def assert_same_model(ours, theirs):
    assert_identical(state_of(ours), dict(theirs.state_dict()))
    assert ours.config.to_dict() == theirs.config.to_dict() and ours.name_or_path == theirs.name_or_path
    assert ours.config._attn_implementation == theirs.config._attn_implementation
    assert ours.generation_config.to_dict() == theirs.generation_config.to_dict()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Several different models, of which the arguments choose one. The config names another dtype than is stored."""
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder, variant="ema", max_shard_size=20_000)
    tiny_model().save_pretrained(folder / "variant")
    tiny_model(rms_norm_eps=0.5).save_pretrained(folder / "sub/folder")
    for path in (folder / "variant").iterdir():
        path.rename(folder / path.name)
    edit(folder / "config.json", dtype="bfloat16")
    edit(folder / "generation_config.json", do_sample=True, top_k=7)
    return folder


@pytest.mark.parametrize(
    "arguments",
    [
        {"dtype": "auto"},
        {"dtype": "float16"},
        {"torch_dtype": torch.float64},
        {"torch_dtype": "auto"},
        {"attn_implementation": "eager"},
        {"subfolder": "sub/folder", "generation_config": transformers.GenerationConfig(max_new_tokens=3)},
        {"variant": "ema"},
        {"use_cache": False, "rms_norm_eps": 0.1, "pad_token_id": 5, "output_hidden_states": True},
        {"config": tiny_config(rms_norm_eps=0.2), "attn_implementation": "eager", "dtype": "auto"},
        {"trust_remote_code": False, "use_safetensors": True, "low_cpu_mem_usage": True, "device_map": None},
        {"trust_remote_code": True, "token": False, "revision": "main", "force_download": True, "cache_dir": None},
    ],
    ids=",".join,
)
def test_arguments_as_in_transformers(folder, arguments):
    arguments = arguments if "torch_dtype" in arguments else {"dtype": torch.float32, **arguments}
    before = str(arguments)
    ours = tpembed.from_pretrained(folder, **arguments)
    assert str(arguments) == before
    assert_same_model(ours, stock(folder, **arguments))


def test_the_default_dtype_is_the_stored_one_and_a_config_may_be_a_path(folder):
    assert tpembed.from_pretrained(folder).dtype == torch.float32
    for config in (folder / "sub/folder", str(folder / "sub/folder/config.json")):
        theirs = transformers.LlamaForCausalLM.from_pretrained(folder, config=config)
        assert_same_model(tpembed.from_pretrained(folder, config=config), theirs)


def test_modules_that_transformers_keeps_in_fp32(folder, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules", ["input_layernorm"])
    ours = tpembed.from_pretrained(folder, dtype=torch.float16)
    assert_same_model(ours, stock(folder, dtype=torch.float16))
    assert {each.dtype for each in ours.parameters()} == {torch.float16, torch.float32}


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"device_map": "auto"}, NotImplementedError),
        ({"device_map": 0}, NotImplementedError),
        ({"tp_plan": "auto"}, NotImplementedError),
        ({"quantization_config": {"quant_method": "fp8"}}, NotImplementedError),
        ({"ignore_mismatched_sizes": True}, NotImplementedError),
        ({"use_safetensors": False}, NotImplementedError),
        ({"atn_implementation": "eager"}, TypeError),
        ({"use_cache": False, "config": tiny_config()}, TypeError),
        ({"config": {"hidden_size": 3}}, TypeError),
        ({"dtype": "int8"}, ValueError),
        ({"dtype": "bf16"}, ValueError),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_what_cannot_work_is_refused_by_name(folder, arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        tpembed.from_pretrained(folder, **arguments)


def sampling_in_the_config_alone(folder):
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", do_sample=True, top_k=3)


def weights_named_in_the_config(folder):
    tiny_model().save_pretrained(folder / "other")
    (folder / "other/model.safetensors").rename(folder / "tuned.safetensors")
    edit(folder / "config.json", transformers_weights="tuned.safetensors")


def shards_with_other_names_and_a_key_in_two(folder):
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    (folder / "parts").mkdir()
    save_file({key: weights[key] + 1 for key in list(weights)[:2]}, folder / "parts/b.safetensors")
    weight_map = {**dict.fromkeys(weights, "a.safetensors"), next(iter(weights)): "parts/b.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def a_config_for_each_version(folder):
    shutil.copy(folder / "config.json", folder / "config.4.0.0.json")
    edit(folder / "config.4.0.0.json", rms_norm_eps=0.5)
    edit(folder / "config.json", configuration_files=["config.4.0.0.json"])


@pytest.mark.parametrize(
    "change",
    [
        sampling_in_the_config_alone,
        weights_named_in_the_config,
        shards_with_other_names_and_a_key_in_two,
        a_config_for_each_version,
    ],
)
def test_folders_as_in_transformers(tmp_path, change):
    tiny_model().save_pretrained(source := tmp_path / "in")
    change(source)
    ours, theirs = tpembed.from_pretrained(source), stock(source)
    assert_same_model(ours, theirs)
    checkpoint.export_hf(tmp_path / "out", ours)
    exported = stock(tmp_path / "out")
    assert_identical(exported(IDS).logits, theirs(IDS).logits)
    assert exported.generation_config.to_dict() == theirs.generation_config.to_dict()


def test_code_and_distributed_checkpoints_in_the_folder_are_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    edit(tmp_path / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    assert_same_model(tpembed.from_pretrained(tmp_path), stock(tmp_path))
    with pytest.raises(NotImplementedError, match="leave out trust_remote_code"):
        tpembed.from_pretrained(tmp_path, trust_remote_code=True)
    (tmp_path / "shard-00001-model-00001-of-00001.safetensors").touch()
    with pytest.raises(NotImplementedError, match="distributed checkpoint"):
        tpembed.from_pretrained(tmp_path)


def test_an_adapter_is_never_ignored_and_the_remedy_gives_transformers_model(tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model().save_pretrained(base := tmp_path / "base")
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(stock(base), lora).save_pretrained(tmp_path / "adapter")
    with pytest.raises(NotImplementedError, match=f"only an adapter; load {base}, .*peft.from_pretrained"):
        tpembed.from_pretrained(tmp_path / "adapter")
    shutil.copytree(tmp_path / "adapter", base, dirs_exist_ok=True)
    with pytest.raises(NotImplementedError, match=r"ignore_adapter=True.*peft\.from_pretrained"):
        tpembed.from_pretrained(base)
    ours = tpembed.integrations.peft.from_pretrained(tpembed.from_pretrained(base, ignore_adapter=True), base)
    torch.testing.assert_close(ours(IDS.to(ours.device)).logits.cpu(), stock(base)(IDS).logits, rtol=1e-4, atol=1e-5)


def untied(source, target):
    model = tpembed.from_pretrained(source, tpembed.init_mesh())
    model.tie_weights()
    checkpoint.export_hf(target, model)
    return state_of(model)


@pytest.mark.ranks
def test_a_tied_config_over_a_different_head_keeps_both(tmp_path):
    tiny_model().save_pretrained(source := tmp_path / "in")
    weights = {key: value.clone() for key, value in load_file(source / "model.safetensors").items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    # Only the second rank reads this row.
    weights["lm_head.weight"][-1] += 1
    save_file(weights, source / "model.safetensors")
    checkpoint.export_hf(tmp_path / "dense", stock(source))
    assert not transformers.AutoConfig.from_pretrained(tmp_path / "dense").tie_word_embeddings
    for state in run_ranks(untied, 2, args=[source, tmp_path / "out"]):
        assert_identical(state, dict(stock(source).state_dict()))
    assert_identical(dict(stock(tmp_path / "out").state_dict()), weights)


def test_the_hubs_arguments(tmp_path):
    main, tuned = save_source(tmp_path / "main"), save_source(tmp_path / "v2/sub", "v", max_shard_size=20_000)
    (tmp_path / "main/pytorch_model.bin").write_text("never downloaded")
    arguments = {"token": "secret", "cache_dir": tmp_path / "cache"}

    def check(expected, **more):
        hub.requests.clear()
        model = tpembed.from_pretrained(NAME, **arguments, **more)
        assert_identical(state_of(model), dict(expected.state_dict()))
        assert model.name_or_path == NAME
        return model, [path.rpartition("/")[2] for method, path in hub.requests if method == "GET"]

    with serving("secret", main=tmp_path / "main", v2=tmp_path / "v2") as hub, client_of(hub.url, tmp_path / "unused"):
        with pytest.raises(OSError, match="token"):
            tpembed.from_pretrained(NAME, cache_dir=tmp_path / "cache")
        with pytest.raises(OSError, match="couldn't find them in the cached files"):
            check(main, local_files_only=True)
        assert {"model.safetensors", "pytorch_model.bin"} & set(check(main)[1]) == {"model.safetensors"}
        assert "model.safetensors" not in check(main)[1]
        assert "model.safetensors" in check(main, force_download=True)[1]
        check(main, local_files_only=True)
        assert not hub.requests
        with pytest.raises(FileNotFoundError, match=r"neither model\.ema\.safetensors"):
            check(main, variant="ema")
        model, _ = check(tuned, revision="v2", subfolder="sub")
        hub.requests.clear()
        shutil.rmtree(tmp_path / "cache")
        checkpoint.export_hf(tmp_path / "out", model)
        assert not hub.requests and not (tmp_path / "unused").exists()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("v5 v7") == [5, 7]


def downloads(url, caches, **arguments):
    mesh = tpembed.init_mesh(2, timeout=3)
    with client_of(url, caches[dist.get_rank()]):
        return state_of(tpembed.from_pretrained(NAME, mesh, **arguments))


def warm_up(folder):
    tpembed.from_pretrained(folder, tpembed.init_mesh(2))
    barrier()


@pytest.mark.ranks
@pytest.mark.slow
def test_a_download_slower_than_the_timeout(tmp_path):
    """Of two ranks with a cold cache, one downloads and one waits for its lock. The other two have the files."""
    expected = dict(save_source(tmp_path / "main").state_dict())
    warm, cold = tmp_path / "warm", tmp_path / "cold"
    run_ranks(warm_up, 4, args=[tmp_path / "main"])
    with serving(main=tmp_path / "main") as hub:
        run_ranks(downloads, 4, args=[hub.url, [warm] * 4], kwargs={"force_download": True})
        assert sum(method == "GET" and path.endswith(".safetensors") for method, path in hub.requests) == 1
        hub.delays[".safetensors"] = 5
        for state in run_ranks(downloads, 4, args=[hub.url, [warm, warm, cold, cold]]):
            assert_identical(state, expected)


def one_rank_leaves():
    # The first mesh's timeout would become that of the pooled ranks.
    tpembed.init_mesh(2)
    with PatientRanks("loading", Ranks.peers_and_replicas(tpembed.init_mesh(2, timeout=3))) as ranks:
        if dist.get_rank() != 3:
            with pytest.raises(TimeoutError, match="heard nothing"):
                agree(ranks, lambda: None)


@pytest.mark.ranks
@pytest.mark.slow
def test_waiting_ranks_do_not_keep_each_other_waiting_for_one_that_is_gone():
    run_ranks(one_rank_leaves, 4, timeout=120)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("model.safetensors.index.json", lambda: "[" + "[]," * 30_000_000 + "[]]", "limit of 24 MiB"),
        ("model.safetensors.index.json", lambda: "[" * 100_000, "limit of 32 levels"),
        ("config.json", lambda: " " * (3 << 20), "limit of 2 MiB"),
        ("config.json", lambda: '{"a":' * 200 + "1" + "}" * 200, "limit of 32 levels"),
        ("config.json", lambda: '{"model_type": "qwen2", "num_hidden_layers": 1000000000}', "limit of 100,000"),
        ("config.json", lambda: '{"model_type": "llama", "num_hidden_layers": 90000}', "20 tensors for 90000 layers"),
        ("generation_config.json", lambda: "[" * 100_000, "limit of 32 levels"),
        ("model.safetensors", lambda: "\0\0\0\2\0\0\0\0" + " " * (1 << 25), "limit of 24 MiB"),
    ],
)
def test_files_past_a_limit_are_refused_quickly(tmp_path, name, text, message):
    tiny_model().save_pretrained(tmp_path, max_shard_size=20_000)
    tpembed.from_pretrained(tmp_path)
    (tmp_path / name).write_text(text())
    start = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            tpembed.from_pretrained(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20 and time.process_time() - start < 5
    finally:
        tracemalloc.stop()
