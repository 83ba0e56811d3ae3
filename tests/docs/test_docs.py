"""Runs every Python sample of the manual on several ranks, and checks its result.

A sample that imports tpembed is a script of its own, and any other continues the one before it. Each needs a check in
doc_checks.py, or an `assert` of its own.
"""

import os
import re
import shlex
import sys
from unittest import mock

import pytest
import torch

import tpembed
from doc_checks import CHECKS, PRETRAINED
from doc_pages import PAGES, blocks, samples
from support import ROOT, run_as_user, whole
from support.tiny_models import tiny_model, transformers
from support.word_tokenizer import word_tokenizer
from tpembed._cli import main as command_line
from tpembed.testing import run_ranks

RANKS = {"docs/fine-tuning.md": 4, "docs/own-models.md": 4}
# The second page's sample reads what the first page's has saved, so one test runs both.
CHECKPOINT_PAGES = ("docs/resuming.md", "docs/checkpoints.md")
OPTIONAL_PACKAGES = ("accelerate", "deepspeed", "peft", "trl")


def forget_accelerate():
    """It keeps its settings for the life of a process, and the ranks are reused."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def scripts(page):
    found = []
    for heading, source in samples(page):
        if not found or re.search(r"^import .*\btpembed\b", source, re.MULTILINE):
            found.append([])
        found[-1].append((page, heading, source))
    return found


def run_script(script, folder):
    names = {"__name__": "__main__"}
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ):
        patch.chdir(folder)
        forget_accelerate()
        for page, heading, source in script:
            if "torch.cuda.graph" in source and not torch.cuda.is_available():
                continue
            torch.manual_seed(0)
            exec(compile(source, f"{page}, {heading}", "exec"), names)
            if (page, heading) in CHECKS:
                CHECKS[page, heading]({**names, "__sample__": source})
        forget_accelerate()


def run_page(page, folder):
    for package in OPTIONAL_PACKAGES:
        if any(package in source for _, source in samples(page)):
            pytest.importorskip(package)
    for name in ("examples", "launch"):
        (folder / name).symlink_to(ROOT / name)
    for script in scripts(page):
        run_ranks(run_script, RANKS.get(page, 2), args=[script, folder])


@pytest.fixture
def offline(tmp_path):
    """A folder in which the samples' pretrained model is a tiny one, since a local path comes before the hub."""
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path / PRETRAINED)
    word_tokenizer().save_pretrained(tmp_path / PRETRAINED)
    return tmp_path


def test_every_sample_is_checked():
    sources = [((page, heading), source) for page in PAGES for heading, source in samples(page)]
    assert [place for place, source in sources if place not in CHECKS and "assert" not in source] == []
    assert set(CHECKS) <= {place for place, _ in sources}


@pytest.mark.ranks
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page) and page not in CHECKPOINT_PAGES])
def test_samples(page, offline):
    run_page(page, offline)


@pytest.mark.ranks
def test_the_checkpoint_samples_and_then_the_commands(offline, monkeypatch, capsys):
    (saving, *others), (reading,) = map(scripts, CHECKPOINT_PAGES)
    for script in (saving + reading, *others):
        run_ranks(run_script, 2, args=[script, offline])
    monkeypatch.chdir(offline)
    lines = [line for _, code in blocks("docs/resuming.md", "bash") for line in code.splitlines()]
    statuses = [command_line(shlex.split(line)[1:]) for line in lines if line.startswith("tpembed ")]
    assert statuses == [0, 0] and "2 rank(s), dp=1 x tp=2" in capsys.readouterr().out
    saved = tiny_model(num_hidden_layers=1)
    tpembed.checkpoint.load(tpembed.checkpoint.latest("run"), saved)
    exported = transformers.AutoModelForCausalLM.from_pretrained("exported")
    torch.testing.assert_close(exported.state_dict(), saved.bfloat16().state_dict(), rtol=0, atol=0)


def finite_gradients(source):
    exec(source, names := {})
    return [bool(whole(parameter.grad).isfinite().all()) for parameter in names["model"].parameters()]


@pytest.mark.ranks
@pytest.mark.hub
def test_the_readme_with_its_real_model():
    for finite in run_ranks(finite_gradients, 2, args=[dict(samples("README.md"))["A training step"]]):
        assert finite and all(finite)


@pytest.mark.hub
def test_the_readmes_one_line_works_in_a_process_that_has_imported_nothing_else():
    (_, code), *_ = samples("README.md")
    run = run_as_user([sys.executable, "-c", code])
    assert run.returncode == 0, run.stderr
