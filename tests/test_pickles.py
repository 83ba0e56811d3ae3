"""What a release pickled opens through `tpembed.migrate`, and today's pickles name only public classes."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn

import tpembed
from support import ROOT
from support.tiny_models import tiny_model, transformers
from support.training_oracle import gradients

# Written by release 0.1, with dense PyTorch's results. Never write them again: add files for a later release.
LAYERS, MODELS = (ROOT / "tests/fixtures" / name for name in ("pickles_0.1.pt", "pickled_models_0.1.pt"))
close = torch.testing.assert_close


def migrated(file):
    return torch.load(file, weights_only=False, pickle_module=tpembed.migrate)


class OnlyPublicNames(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("tpembed"):
            assert module in ("tpembed", "tpembed.nn") and name.partition(".")[0] in tpembed.__all__, (module, name)
        return super().find_class(module, name)


def pickled_again(value):
    return OnlyPublicNames(io.BytesIO(pickle.dumps(value))).load()


def test_layers_that_release_0_1_pickled_still_run():
    released = migrated(LAYERS)["layers"]
    for layers in (released, pickled_again(released)):
        assert len({type(layer) for layer, *_ in layers}) == 6
        for layer, args, kwargs, expected in layers:
            close(layer(*args, **kwargs), expected)


@pytest.mark.parametrize("name", ["gemma3_text", "phi3", "gpt2", "granite", "lora", "own"])
def test_models_that_release_0_1_pickled_still_train(name):
    stored = torch.load(MODELS)
    if name != "own" and transformers.__version__ != stored["transformers"]:
        pytest.skip("transformers opens only its own version's pickles")
    if name == "lora":
        pytest.importorskip("peft")
    case, ids = stored["models"][name], stored["ids"]
    file = io.BytesIO(case["pickle"].numpy().tobytes())
    released = tpembed.migrate.load(file) if name == "own" else migrated(file)
    for model in (pickled_again(released), copy.deepcopy(released), released):
        close(tpembed.full_state_dict(model), case["state"], rtol=0, atol=0)
        if name == "own":
            loss = model(ids).sin().sum()
        else:
            output = model(ids, labels=ids)
            loss = output.loss
            # Phi-3 was saved with logits="always", and Granite with "never".
            assert (output.logits is not None) == (name == "phi3")
            assert (model.eval()(ids, labels=ids).logits is None) == (name == "granite")
            resized = copy.deepcopy(model)
            assert resized.resize_token_embeddings(20).num_embeddings == resized.lm_head.vocab_size == 20
        loss.backward()
        close(loss, case["loss"])
        close(gradients(model), case["gradients"])


def test_the_halves_of_phi3s_matrix_are_joined_in_a_pickled_optimizer_too():
    stored = migrated(ROOT / "tests/fixtures/pickled_phi3_mlp_0.1.pt")
    stored["mlp"](stored["x"]).sin().sum().backward()
    stored["optimizer"].step()
    close(stored["mlp"].state_dict(), stored["next"])
    # One that has neither half, as with LoRA, must stay as it is.
    other = torch.optim.AdamW(stored["mlp"].down_proj.parameters())
    tpembed.migrate._join_in_optimizer(other, *(nn.Parameter(torch.ones(2, 2)) for _ in range(3)))
    assert other.state_dict()["state"] == {}


def test_todays_pickles_name_only_public_classes_and_pass_through_the_migration():
    x, dense = torch.ones(2, 3), tiny_model("phi3")
    layers = nn.Sequential(tpembed.ColumnParallelLinear(3, 4, fp8=True), tpembed.RowParallelLinear(4, 3))
    assert torch.equal(pickled_again(layers)(x), layers(x))
    model, ids = tpembed.parallelize(copy.deepcopy(dense)), torch.arange(6)[None]
    assert inspect.signature(pickled_again(model).forward) == inspect.signature(dense.forward)
    close(pickled_again(model.model)(ids)[0], dense.model(ids)[0])
    close(tpembed.migrate.load(io.BytesIO(pickle.dumps(model)))(ids, labels=ids).loss, dense(ids, labels=ids).loss)
