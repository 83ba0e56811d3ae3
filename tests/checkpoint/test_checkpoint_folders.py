"""Run folders, and what overwriting and pruning may touch."""

import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from support import ROOT
from support.checkpoints import assert_identical, files_in
from tpembed import checkpoint
from tpembed._cli import main

MANIFEST = "tpembed-checkpoint.json"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def save_steps(run, *steps, **options):
    for step in steps:
        checkpoint.save(run, nn.Linear(2, 2), extra=step, step=step, **options)


def make_newer(folder):
    (folder / MANIFEST).write_text(json.dumps({"format": "tpembed-checkpoint", "version": 3}))


def test_a_run_keeps_its_last_steps(tmp_path):
    run = tmp_path / "a run's [1] *"
    assert checkpoint.latest(run) is None
    save_steps(run, 0, 9, 10, 99_999_999, 100_000_000, keep=3, background=True)
    assert checkpoint.load(checkpoint.latest(run), nn.Linear(2, 2)) == 100_000_000
    assert names_in(run) == ["step-00000010", "step-100000000", "step-99999999"]


def test_going_back_deletes_neither_the_new_step_nor_later_ones(tmp_path):
    save_steps(tmp_path, 1, 5)
    save_steps(tmp_path, 3, keep=1)
    assert names_in(tmp_path) == ["step-00000003", "step-00000005"]


def test_only_tpembeds_files_are_deleted(tmp_path):
    run = tmp_path / "run"
    save_steps(run, 1, 2)
    checkpoint.save(run / "best", nn.Linear(2, 2))
    checkpoint.save(tmp_path / "elsewhere", nn.Linear(2, 2))
    (run / "step-00000000").symlink_to(tmp_path / "elsewhere")
    (run / "step-00000003").mkdir()
    make_newer(run / "step-00000002")
    (run / "step-00000005").mkdir()
    ours = {f"run/step-00000001/{name}" for name in names_in(run / "step-00000001")}
    for path in ("step-00000001/notes.txt", "step-00000005/model.safetensors", "step-00000004"):
        (run / path).write_text("mine")
    others = {name: content for name, content in files_in(tmp_path).items() if name not in ours}
    save_steps(run, 5, 5, keep=1)
    after = files_in(tmp_path)
    assert others.items() <= after.items() and not ours & set(after) and len(after) == len(others) + 4
    assert (run / "step-00000003").is_dir()


def test_an_incomplete_checkpoint_is_neither_found_nor_counted(tmp_path, caplog):
    save_steps(tmp_path, 1, 2, 3)
    (tmp_path / "step-00000003" / MANIFEST).unlink()
    next((tmp_path / "step-00000002").glob("*-model-*")).unlink()
    assert checkpoint.latest(tmp_path) == tmp_path / "step-00000001"
    assert "passing over" in caplog.text and "step-00000002" in caplog.text
    save_steps(tmp_path, 4, keep=2)
    assert names_in(tmp_path) == ["step-00000001", "step-00000002", "step-00000004"]


def test_a_run_with_nothing_readable_is_not_mistaken_for_a_new_one(tmp_path):
    save_steps(tmp_path, 1)
    next(tmp_path.glob("*/*-model-*")).write_bytes(b"")
    with pytest.raises(ValueError, match="is damaged: it has 0 bytes"):
        checkpoint.latest(tmp_path)
    save_steps(tmp_path, 1, 2)
    make_newer(tmp_path / "step-00000002")
    for call in (lambda: checkpoint.latest(tmp_path), lambda: save_steps(tmp_path, 2)):
        with pytest.raises(ValueError, match="format version 3"):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 2}, "keep needs step"),
        ({"step": 1, "keep": 0}, "keep must be"),
        *(({"step": step}, "step must be") for step in (-1, 1.0, True, "1")),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        checkpoint.save(tmp_path, nn.Linear(2, 2), **options)
    assert names_in(tmp_path) == []


def test_a_background_save_holds_the_values_of_the_moment_it_was_called(tmp_path):
    model, position, release = nn.Linear(2, 2), torch.tensor([1]), threading.Event()
    expected = {key: value.clone() for key, value in model.state_dict().items()}
    # Holds back the next thread at its first call.
    threading.setprofile(lambda *_: release.wait(60))
    try:
        checkpoint.save(os.path.relpath(tmp_path), model, extra=position, background=True)
        assert not any(files_in(tmp_path).values()), "nothing is written yet"
        model.reset_parameters()
        position += 1
    finally:
        release.set()
        checkpoint.wait()
        threading.setprofile(None)
    assert checkpoint.load(tmp_path, model) == 1
    assert_identical(dict(model.state_dict()), expected)


def test_a_checkpoint_is_not_mistaken_for_a_new_run(tmp_path):
    checkpoint.save(tmp_path, nn.Linear(2, 2))
    with pytest.raises(ValueError, match="is a checkpoint, not a run folder"):
        checkpoint.latest(tmp_path)


def resumed(run):
    return checkpoint.load(checkpoint.latest(run), nn.Linear(2, 2))


def steps_in(run):
    return [int(path.name.removeprefix("step-")) for path in sorted(run.glob("step-*"))]


def test_latest_follows_a_rollback(tmp_path):
    run = tmp_path / "run"
    save_steps(run, 100, 200, 300, 150, 250)
    assert resumed(run) == 250 and checkpoint.load(run / "step-00000300", nn.Linear(2, 2)) == 300
    shutil.copytree(run, copy := tmp_path / "copy")
    for path in copy.rglob("*"):
        os.utime(path, (0, 2e9 if "step-00000300" in str(path) else 0))
    assert resumed(copy) == 250
    # A save that never finished, and one that is damaged, lead back along the new line.
    (copy / "step-00000250" / MANIFEST).unlink()
    next(run.glob("step-00000250/*-model-*")).unlink()
    assert resumed(copy) == resumed(run) == 150
    checkpoint.save(checkpoint.latest(run), nn.Linear(2, 2), extra="again")
    assert resumed(run) == "again"
    for step in (300, 300, 100, 400):
        save_steps(run, step)
        assert resumed(run) == step


def test_abandoned_steps_are_not_counted_and_go_once_the_kept_ones_are_past_them(tmp_path):
    save_steps(tmp_path, 100, 200, 300)
    for step, left in [(150, [100, 150, 200, 300]), (250, [150, 200, 250, 300]), (260, [250, 260, 300])]:
        save_steps(tmp_path, step, keep=2)
        assert steps_in(tmp_path) == left and resumed(tmp_path) == step
    save_steps(tmp_path, 350, 360, keep=2)
    assert steps_in(tmp_path) == [350, 360]


def test_a_released_run_folder_resumes_and_rolls_back(tmp_path):
    for folder in ("step-00000020", "step-00000010", "."):
        shutil.copytree(ROOT / "tests/fixtures/checkpoint_v1", tmp_path / folder, dirs_exist_ok=True)
    assert checkpoint.latest(tmp_path) == tmp_path / "step-00000020"
    save_steps(tmp_path, 15)
    assert resumed(tmp_path) == 15


@pytest.mark.parametrize("steps", [(1, None, 2, None, None, 1), (None, 1, None)], ids=str)
def test_latest_is_the_last_save_with_or_without_a_step(tmp_path, steps):
    for number, step in enumerate(steps):
        checkpoint.save(tmp_path, nn.Linear(2, 2), extra=number, step=step)
        assert number == 0 or resumed(tmp_path) == number


def test_a_step_may_be_any_kind_of_integer(tmp_path):
    save_steps(tmp_path, 1, np.int64(3), torch.tensor(4), keep=np.int32(2))
    assert steps_in(tmp_path) == [3, 4]
    with pytest.raises(FileNotFoundError, match=r"is a run folder; load tpembed.checkpoint.latest\(run\)"):
        checkpoint.load(tmp_path, nn.Linear(2, 2))


def test_urls_are_refused_and_a_tilde_is_the_home_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    model = nn.Linear(2, 2)
    for url in ("s3://bucket/run", Path("gs://b"), "simplecache::s3://b"):
        for call, args in ((checkpoint.save, [model]), (checkpoint.load, [model]), (checkpoint.latest, [])):
            with pytest.raises(ValueError, match="is a URL"):
                call(url, *args)
        assert main(["inspect", str(url)]) == 1 and "is a URL" in capsys.readouterr().err
    save_steps("~/run", 1)
    assert names_in(tmp_path) == ["home"] and checkpoint.latest("~/run") == tmp_path / "home/run/step-00000001"
    assert checkpoint.load("~/run/step-00000001", model) == 1 and main(["inspect", "~/run"]) == 0
    save_steps("12:30", 2)
    assert checkpoint.latest("12:30") == Path("12:30/step-00000002")
    # Where release 0.1 put this run.
    (tmp_path / "home").rename(tmp_path / "~")
    with pytest.raises(ValueError, match="move it there"):
        checkpoint.latest("~/run")
