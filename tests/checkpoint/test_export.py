"""An export is ready to serve, and replaces an earlier one whole or not at all."""

import errno
import json
import os
import shutil
import sys
import time

import pytest
import torch
import torch.distributed as dist

import tpembed
from support.checkpoints import assert_identical, files_in
from support.hubs import NAME, client_of, save_source, serving, tiny_tokenizer
from support.tiny_models import VOCAB, tiny_model, transformers
from tpembed import checkpoint
from tpembed._cli import main
from tpembed.checkpoint._storage._claim import claim
from tpembed.testing import run_ranks

stock, tokenizer_in = transformers.AutoModelForCausalLM.from_pretrained, transformers.AutoTokenizer.from_pretrained
CHAT = [{"role": "user", "content": "w5 w6 w7"}]
# The calls by which an export changes the disk.
EFFECTS = {"mkdir", "open", "write", "link", "symlink", "replace", "unlink", "rmdir"}


def word_in(folder):
    """Which of the tiny tokenizers the folder has."""
    return tokenizer_in(folder).convert_ids_to_tokens(5)[0]


def assert_no_tokenizer(folder):
    """A Llama's fails for want of a vocabulary before it reads the placeholder."""
    with pytest.raises(ValueError, match=r"this export has no tokenizer; export with|Couldn't instantiate the backend"):
        tokenizer_in(folder)


def exports_both_ways(folder):
    mesh = tpembed.init_mesh()
    checkpoint.export_hf(folder / "loaded", tpembed.from_pretrained(folder / "in", mesh))
    checkpoint.export_hf(folder / "parallelized", tpembed.parallelize(stock(folder / "in"), mesh))
    return sorted(os.listdir(folder / "parallelized"))


@pytest.mark.ranks
def test_a_pipeline_serves_the_export_as_it_does_the_source(tmp_path):
    save_source(tmp_path / "in")
    listings = run_ranks(exports_both_ways, 2, args=[tmp_path])
    assert listings == [sorted([".tpembed-tokenizer.json", *os.listdir(tmp_path / "in")])] * 2
    pipelines = [transformers.pipeline("text-generation", str(tmp_path / each)) for each in os.listdir(tmp_path)]
    first, *others = (pipeline(CHAT, max_new_tokens=5, do_sample=False) for pipeline in pipelines)
    assert others == [first] * 2 and first[0]["generated_text"][1]["content"]


def test_the_source_may_be_gone(tmp_path, caplog):
    save_source(tmp_path / "in")
    ours, theirs = tpembed.from_pretrained(tmp_path / "in"), stock(tmp_path / "in")
    checkpoint.export_hf(tmp_path / "earlier", theirs)
    shutil.rmtree(tmp_path / "in")
    for name, model in (("ours", ours), ("earlier", theirs), ("theirs", theirs)):
        checkpoint.export_hf(tmp_path / name, model)
    assert word_in(tmp_path / "ours") == word_in(tmp_path / "earlier") == "w"
    assert_no_tokenizer(tmp_path / "theirs")
    assert caplog.text.count("gets no tokenizer") == 1


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "gemma2"])
def test_without_a_tokenizer_loading_one_fails_until_one_is_saved(tmp_path, family):
    checkpoint.export_hf(tmp_path, tiny_model(family))
    assert_no_tokenizer(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    checkpoint.export_hf(tmp_path, tiny_model(family))
    assert word_in(tmp_path) == "w"


def test_a_model_that_transformers_took_from_the_hub(tmp_path, monkeypatch):
    save_source(tmp_path / "main")
    monkeypatch.setattr("tpembed.checkpoint._source._ANSWER_SECONDS", 1)
    with serving(main=tmp_path / "main") as hub, client_of(hub.url, tmp_path / "cache"):
        for name in ("config.json", "generation_config.json", "model.safetensors"):
            transformers.utils.cached_file(NAME, name)
        model = tpembed.parallelize(stock(NAME, local_files_only=True))
        hub.delays[""], start = 20, time.monotonic()
        checkpoint.export_hf(tmp_path / "out", model)
        assert time.monotonic() - start < 10
        assert_no_tokenizer(tmp_path / "out")
        hub.delays.clear()
        monkeypatch.setattr("tpembed.checkpoint._source._ANSWER_SECONDS", 30)
        checkpoint.export_hf(tmp_path / "out", model)
        hub.requests.clear()
        checkpoint.export_hf(tmp_path / "cached", model)
        assert word_in(tmp_path / "out") == word_in(tmp_path / "cached") == "w" and not hub.requests


def test_whose_tokenizer_an_export_has(tmp_path):
    save_source(tmp_path / "a", "a"), save_source(tmp_path / "b", "b")
    tiny_tokenizer("a", template={"default": "x", "tools": "y"}).save_pretrained(tmp_path / "a")
    a, b, out = tpembed.from_pretrained(tmp_path / "a"), tpembed.from_pretrained(tmp_path / "b"), tmp_path / "out"

    def exported(model, **options):
        checkpoint.export_hf(out, model, **options)
        return word_in(out)

    assert exported(a) == "a" and tokenizer_in(out).chat_template == {"default": "x", "tools": "y"}
    assert exported(b) == "b" and not (out / "additional_chat_templates").exists()
    assert exported(b, tokenizer=tiny_tokenizer("c", template=None)) == "c" and not tokenizer_in(out).chat_template
    assert exported(b) == "c" and exported(a) == "a" and exported(a, tokenizer=tmp_path / "b") == "b"
    (out / "chat_template.jinja").write_text("mine")
    assert exported(b) == "b" and tokenizer_in(out).chat_template == "mine"
    tiny_tokenizer("u").save_pretrained(out)
    assert exported(a) == exported(b) == exported(tiny_model()) == "u"
    assert exported(a, tokenizer=tiny_tokenizer("c")) == "c"
    before = files_in(out)
    for tokenizer, error in ((tmp_path / "absent", FileNotFoundError), (3, TypeError)):
        with pytest.raises(error, match="tokenizer"):
            exported(b, tokenizer=tokenizer)
    assert files_in(out) == before
    checkpoint.export_hf(out, tiny_model())
    assert_no_tokenizer(out)


def test_the_sources_legacy_files_hold_but_do_not_override_a_tokenizer_saved_later(tmp_path):
    save_source(source := tmp_path / "in")
    special_tokens = {"pad_token": {"content": "w3", "lstrip": True}, "bos_token": "w1"}
    (source / "special_tokens_map.json").write_text(json.dumps(special_tokens))
    checkpoint.export_hf(tmp_path / "out", tpembed.from_pretrained(source))
    tokenizer, original = tokenizer_in(tmp_path / "out"), tokenizer_in(source)
    assert tokenizer.special_tokens_map == original.special_tokens_map and tokenizer.pad_token == "w3"
    assert tokenizer.added_tokens_decoder == original.added_tokens_decoder
    original.pad_token = "w4"
    original.save_pretrained(tmp_path / "out")
    assert tokenizer_in(tmp_path / "out").pad_token == "w4"


def test_a_resized_vocabulary_never_gets_a_tokenizer_that_may_lack_its_new_tokens(tmp_path, caplog):
    save_source(tmp_path / "in", vocab_size=VOCAB + 7)
    model, tokenizer, out = stock(tmp_path / "in"), tokenizer_in(tmp_path / "in"), tmp_path / "out"
    model.resize_token_embeddings(len(tokenizer))
    checkpoint.export_hf(out, model)
    assert word_in(out) == "w"
    tokenizer.add_tokens(["<tool>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    checkpoint.export_hf(out, model)
    assert_no_tokenizer(out)
    assert f"vocabulary of {VOCAB + 7}, and the model's has {VOCAB + 1}" in caplog.text
    checkpoint.export_hf(out, model, tokenizer=tokenizer)
    assert tokenizer_in(out).encode("<tool>") == [VOCAB] and stock(out).lm_head.out_features == VOCAB + 1


def test_the_command_takes_a_tokenizer(tmp_path):
    checkpoint.save(tmp_path / "run", save_source(tmp_path / "in"))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--tokenizer", str(tmp_path / "in")]) == 0
    assert word_in(tmp_path / "out") == "w"


def test_the_command_brings_the_tokenizer_that_the_run_started_from(tmp_path):
    save_source(tmp_path / "in")
    for name, load in (("ours", tpembed.from_pretrained), ("theirs", stock)):
        checkpoint.save(tmp_path / "run", load(tmp_path / "in"))
        assert main(["export", str(tmp_path / "run"), str(tmp_path / name)]) == 0
        assert word_in(tmp_path / name) == "w"


def refusals(folder):
    model, out = tpembed.parallelize(tiny_model(), tpembed.init_mesh()), folder / "out"
    with torch.no_grad():
        model.model.norm.weight[:2] = torch.tensor([-torch.inf, 1e5])
    with pytest.raises(ValueError, match=r"model\.norm\.weight holds 100000, too large for torch\.float16"):
        checkpoint.export_hf(out, model, dtype=torch.float16, max_file_bytes=20_000)
    with pytest.raises(FileExistsError, match="has an adapter"):
        checkpoint.export_hf(folder / "adapter", model)
    with pytest.raises(FileExistsError, match="another job is writing"):
        checkpoint.export_hf(folder / "claimed", model)
    with pytest.raises(ValueError, match="is a URL"):
        checkpoint.export_hf("s3://bucket/model" if dist.get_rank() else out, model)
    with pytest.raises(ValueError, match="16 bits or more"):
        checkpoint.export_hf(out, model, dtype=torch.float8_e4m3fn)
    checkpoint.export_hf(folder / "wide", model, dtype=torch.bfloat16)


@pytest.mark.ranks
def test_every_rank_refuses_an_export_that_would_read_otherwise(tmp_path):
    checkpoint.export_hf(tmp_path / "out", tiny_model())
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text("{}")
    before = [files_in(tmp_path / name) for name in ("out", "adapter")]
    with claim(tmp_path / "claimed"):
        run_ranks(refusals, 2, args=[tmp_path])
    assert [files_in(tmp_path / name) for name in ("out", "adapter")] == before
    assert stock(tmp_path / "wide").model.norm.weight[0] == -torch.inf


def visible(folder):
    return {name: content for name, content in files_in(folder).items() if not name.startswith(".tpembed-")}


def states_during(action, folder, copies):
    """Copy the folder as a kill would leave it before each change of the disk, wherever its entries have changed."""
    seen = {}

    def copy(frame, event, function):
        if event == "c_call" and function.__name__ in EFFECTS:
            entries = tuple((path, path.lstat().st_ino) for path in sorted(folder.rglob("*")))
            if entries not in seen:
                seen[entries] = shutil.copytree(folder, copies / str(len(seen)), symlinks=True)

    sys.setprofile(copy)
    try:
        action()
    finally:
        sys.setprofile(None)
    return list(seen.values())


@pytest.mark.parametrize(
    ("old_bytes", "new_bytes", "links"),
    [(10**9, 40_000, True), pytest.param(40_000, 10**9, True, marks=pytest.mark.slow), (10**9, 10**9, False)],
)
def test_a_kill_at_any_moment_leaves_the_whole_old_export_or_the_whole_new(
    tmp_path, monkeypatch, old_bytes, new_bytes, links
):
    def no_link(*arguments, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    dense = {"a": save_source(tmp_path / "a", "a"), "b": save_source(tmp_path / "b", "b", rms_norm_eps=0.5)}
    tiny_tokenizer("a", template={"default": "x", "tools": "y"}).save_pretrained(tmp_path / "a")
    out, model = tmp_path / "out", tpembed.from_pretrained(tmp_path / "b")
    model.generation_config.max_new_tokens = 3
    checkpoint.save(out / "checkpoint-1", torch.nn.Linear(2, 2))
    (out / "notes.txt").write_text("mine")
    users = visible(out)
    checkpoint.export_hf(out, tpembed.from_pretrained(tmp_path / "a"), max_file_bytes=old_bytes)
    old = visible(out)
    if not links:
        monkeypatch.setattr(os, "link", no_link)
    states = states_during(lambda: checkpoint.export_hf(out, model, max_file_bytes=new_bytes), out, tmp_path / "copies")
    new, outcomes, loaded = visible(out), "", set()
    assert users.items() <= new.items() and not any(path.is_symlink() for path in out.rglob("*"))
    for state in states:
        outcomes += "a" if visible(state) == old else "b" if visible(state) == new else "-"
        if outcomes[-1] == "-":
            assert not links and not (state / "config.json").exists()
        elif (kind := (outcomes[-1], sum(path.is_symlink() for path in state.iterdir()) // 4)) not in loaded:
            loaded.add(kind)
            assert_identical(stock(state).state_dict(), dense[outcomes[-1]].state_dict())
            assert tokenizer_in(state).chat_template == tokenizer_in(tmp_path / outcomes[-1]).chat_template
        # The next export tidies up first, even if it then fails.
        with pytest.raises(FileNotFoundError, match="absent"):
            checkpoint.export_hf(state, model, tokenizer=tmp_path / "absent")
        assert visible(state) in {"a": [old] if links else [old, new], "-": [new], "b": [new]}[outcomes[-1]]
        assert not any(path.is_symlink() or path.name == ".tpembed-export" for path in state.rglob("*"))
    assert outcomes == "".join(sorted(outcomes, key="a-b".index)) and min(map(outcomes.count, "ab")) > 5
