import math
import runpy

import pytest

import tpembed
from support import ROOT, run_python
from tpembed.testing import run_ranks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.hub)])
def test_continuous_batching_equals_gpt2s_own_embeddings(real, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=99, n_positions=128, n_embd=24, n_layer=1, n_head=2)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    run = run_python("examples/continuous_batching.py", *([] if real else ["--model", tmp_path]))
    assert run.returncode == 0, run.stderr
    assert "every row equals the model's own" in run.stdout


def test_hashed_features_are_learned():
    run = run_python("examples/hashed_features.py")
    assert run.returncode == 0, run.stderr
    assert "1320 of 4096 rows" in run.stdout
    assert float(run.stdout.split()[-1]) < 0.75 * math.log(2)


def learn_hashed_features():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        return runpy.run_path(str(ROOT / "examples/hashed_features.py"))["train"](tpembed.init_mesh(tp=1), steps=100)


@pytest.mark.ranks
def test_hashed_features_are_learned_on_two_ranks():
    assert max(run_ranks(learn_hashed_features, 2)) < 0.75 * math.log(2)
