"""The `tpembed` command."""

import sys

import torch

from support import ROOT, run_python
from support.checkpoints import assert_identical
from tpembed import checkpoint
from tpembed._cli import main

VERSION_1 = ROOT / "tests/fixtures/checkpoint_v1"


def test_inspect_as_a_program_that_imports_no_optional_package():
    run = run_python("-X", "importtime", "-m", "tpembed", "inspect", VERSION_1, "--tensors")
    assert run.returncode == 0, run.stderr
    for fact in ("version 1", "dp=1 x tp=2", "4 tensors, 28 elements", "AdamW", "verified", "tied to embedding.weight"):
        assert fact in run.stdout
    assert "verifying" in run.stderr and "100%" in run.stderr
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "torch" in imported and not imported & {"transformers", "huggingface_hub", "accelerate", "deepspeed"}


def test_export_takes_a_runs_latest_weights_even_if_its_other_state_is_lost(tmp_path, capsys):
    from support.tiny_models import tiny_model, transformers

    for step in (1, 2):
        checkpoint.save(tmp_path / "run", model := tiny_model(), step=step)
    options = ["--dtype", "bfloat16", "--max-file-bytes", "20000"]
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), *options]) == 0
    assert "writing" in capsys.readouterr().err
    next(tmp_path.glob("run/step-00000002/*-state-*")).unlink()
    assert main(["export", str(tmp_path / "run/step-00000002"), str(tmp_path / "rescued"), *options]) == 0
    for folder in ("out", "rescued"):
        exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        assert_identical(dict(exported.state_dict()), {k: v.bfloat16() for k, v in model.state_dict().items()})


def test_errors_take_one_line(tmp_path, capsys):
    checkpoint.save(tmp_path, torch.nn.Linear(2, 2))
    path = next(tmp_path.glob("*-model-*"))
    path.write_bytes(path.read_bytes()[::-1])
    for arguments, message in [
        (["inspect", tmp_path / "two\nlines"], "is not a complete checkpoint"),
        (["inspect", sys.executable], "Not a directory"),
        (["inspect", tmp_path], f"{path} is damaged"),
        (["export", tmp_path, tmp_path / "out"], "not of a transformers model"),
    ]:
        assert main(list(map(str, arguments))) == 1
        output = capsys.readouterr()
        (line,) = output.err.splitlines()
        assert line.startswith("tpembed: error: ") and message in line and not output.out
    assert main(["inspect", str(tmp_path), "--no-verify"]) == 0
    assert "checksums not checked" in capsys.readouterr().out
