import re
from pathlib import Path

import pytest

from support import ROOT, whole
from tpembed.testing import run_ranks

pytest.importorskip("transformers")


def run_sample(source):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        namespace = {}
        exec(source, namespace)
    layers = [namespace[name] for name in ("model", "embedding", "mlp", "head") if name in namespace]
    return [bool(whole(parameter.grad).isfinite().all()) for layer in layers for parameter in layer.parameters()]


@pytest.mark.parametrize("page", [pytest.param("README.md", marks=pytest.mark.hub), "docs/api.md", "docs/training.md"])
def test_samples_run_on_two_ranks_and_give_gradients(page):
    samples = re.findall(r"```python\n(.*?)```", Path(ROOT, page).read_text(encoding="utf-8"), re.DOTALL)
    assert samples
    for source in samples:
        for finite in run_ranks(run_sample, 2, args=[source]):
            assert finite and all(finite)
