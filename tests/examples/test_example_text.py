"""How the examples read `--text` and `--config`, with the examples run inside the ranks."""

import contextlib
import io
import json
import runpy
import sys

import pytest
import torch.distributed as dist

from support import ROOT
from tpembed.testing import run_ranks

pytest.importorskip("transformers")
from examples.byte_model import ByteTokenizer
from examples.text_data import read_tokens

TEXT = "café\nau lait\n"
UNUSABLE = {
    "empty": (b"", "is empty"),
    "blank": (b"\xef\xbb\xbf \r\n", "is empty"),
    "short": (b"abc", "too short: 3 tokens"),
    "latin-1": (TEXT.encode("latin-1") * 20, "not UTF-8"),
    "utf-16": (TEXT.encode("utf-16") * 20, "not UTF-8"),
    "utf-16 with no mark": ("au lait\n".encode("utf-16-le") * 20, "not UTF-8"),
    "missing": (None, "No such file"),
}


def tokens_of(paths):
    return read_tokens(paths[dist.get_rank()], ByteTokenizer(), 4).tolist()


@pytest.mark.ranks
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_byte_order_marks_and_line_ends(tmp_path, encoding, line_end):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=line_end)
    assert run_ranks(tokens_of, 2, args=[[tmp_path / "text"] * 2]) == [list(TEXT.encode())] * 2


@pytest.mark.ranks
@pytest.mark.parametrize("other", ["another text", None])
def test_a_node_with_another_file_or_none_gets_the_first_ones_text(tmp_path, other):
    (tmp_path / "first").write_text(TEXT, encoding="utf-8")
    if other:
        (tmp_path / "second").write_text(other)
    assert run_ranks(tokens_of, 2, args=[[tmp_path / "first", tmp_path / "second"]]) == [list(TEXT.encode())] * 2


def last_words(example, options):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as errors:
        patch.syspath_prepend(ROOT / "examples")
        patch.setattr(sys, "argv", [example, *map(str, options)])
        with pytest.raises(SystemExit, match=r"^1$"):
            runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return errors.getvalue().splitlines()[-1]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("example", "package", "options"),
    [
        ("train.py", "transformers", ["--config", ROOT / "examples/tiny_llama.json"]),
        ("train_deepspeed.py", "deepspeed", ["--config", ROOT / "examples/tiny_llama.json"]),
        ("lora.py", "peft", ["--bytes"]),
    ],
)
def test_unusable_text_names_the_cause_on_every_rank(tmp_path, example, package, options):
    pytest.importorskip(package)
    for name, (content, cause) in UNUSABLE.items():
        if content is not None:
            (tmp_path / name).write_bytes(content)
        for line in run_ranks(last_words, 2, args=[example, [*options, "--text", tmp_path / name]]):
            assert line.startswith("error: ") and str(tmp_path / name) in line and cause in line


@pytest.mark.ranks
def test_a_wrongly_typed_setting_names_the_cause_in_one_line(tmp_path):
    path, settings = tmp_path / "config.json", json.loads((ROOT / "examples/tiny_llama.json").read_text())
    for change, cause in [
        ({"hidden_size": "128"}, '"hidden_size": "128" is a number in quotes'),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": "1e4"}}, '"rope_theta": "1e4" is a number in'),
        ({"num_hidden_layers": 2.5}, "'num_hidden_layers' expected int, got float"),
        ({"vocab_size": None}, "'vocab_size' expected int"),
        ({"hidden_size": -128}, "negative dimension -128"),
    ]:
        path.write_text(json.dumps(settings | change))
        for line in run_ranks(last_words, 2, args=["train.py", ["--config", path]]):
            assert line.startswith(f"error: {path}") and cause in line
