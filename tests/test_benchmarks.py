"""The benchmarks' harness, cases and report, at tiny shapes on the CPU."""

import dataclasses
import os
import sys
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tpembed
from benchmarks import (
    accuracy,
    batches,
    convergence,
    cost_model,
    data,
    environment,
    link,
    model_rivals,
    profiling,
    records,
    scenes,
    text,
    timeline,
    timing,
    warm_up,
)
from benchmarks.__main__ import main
from benchmarks.case import Case, Step, Workload
from benchmarks.cases import all_cases, loss, tensor_parallel, whole_step
from benchmarks.harness import Harness
from benchmarks.llama import TINY_LLAMA
from benchmarks.report import __main__ as report
from benchmarks.report import headline, page
from benchmarks.report.chart import SLOWER
from benchmarks.report.markdown import END, START, TIMES
from support.overlap import overlapping
from tpembed.ops.matmul import _gemm
from tpembed.testing import run_ranks
from tpembed_kernels.matmul import hopper

CPU = torch.device("cpu")
SMOKE = ["--smoke", "--rounds", "2", "--rivals", "tpembed", "eager", "floor"]
EXPECTED = torch.arange(1.0, 5.0, dtype=torch.float64)


@pytest.fixture(scope="module", autouse=True)
def global_state_restored():
    """The benchmarks are a program of their own: they open a fake process group and change autograd's threading."""
    with torch.autograd.set_multithreading_enabled(True):
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def giving(tensor):
    return lambda: Step(lambda _iteration: (tensor,))


def run_rivals(rivals, slow_rivals=None, **options):
    workload = Workload(lambda: {"output": EXPECTED}, rivals, slow_rivals or {})
    return Harness(CPU, rounds=3, **options).run(Case("toy", "Toy", lambda _device: workload))


def timed(ms):
    return {"ms": ms, "min_ms": 0.9 * ms, "max_ms": 1.1 * ms, "peak_bytes": 3 << 20, "errors": {"output": 0.002}}


@pytest.mark.slow
def test_every_case_runs_and_matches_its_reference(tmp_path, capsys, monkeypatch):
    pytest.importorskip("transformers")
    graphs = []
    # Traced and run as it is, since Inductor would take minutes.
    backend = lambda graph, _inputs: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    out = tmp_path / "results.json"
    assert main([*SMOKE, "--out", str(out)]) == 0
    results = records.read(out)
    assert results["versions"]["torch"] == torch.__version__
    assert list(results["cases"]) == [case.name for case in all_cases(smoke=True)]
    printed, rendered = capsys.readouterr().out, page.render(results)
    for name, case in results["cases"].items():
        assert not case["not_run"]
        assert name in printed and name in rendered
        assert 0 < case["rivals"]["tpembed"]["min_ms"] <= case["rivals"]["tpembed"]["ms"]
        # The modelled link computes no sums.
        for rival, most in () if name.startswith("tp-link") else (("tpembed", 0.01), ("eager", 0.05)):
            assert max(case["rivals"][rival]["errors"].values()) <= most
        assert ("host_ms" in case["rivals"]["tpembed"]) == name.startswith(("step", "loop", "tp-link"))
    assert not graphs
    scenes_run = 6 + any("lora" in name for name in results["cases"])
    assert rendered.count("| Error | Host time | Launches |") == scenes_run and "against eager's" in printed


@pytest.mark.parametrize("kind", ["step tiny T", "Qwen3", "packed", "padded", "loop tiny T=8"])
def test_compiled_peers_compute_the_same_step(kind, monkeypatch):
    pytest.importorskip("transformers")
    graphs = []
    backend = lambda graph, _inputs: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    (case,) = (each for each in all_cases(smoke=True) if kind in each.name)
    record = Harness(CPU, rounds=1, rivals=["compile (layers and", "compile (auto", "compile (bf16"]).run(case)
    assert not record["not_run"] and len(record["rivals"]) == (2 if "loop" in kind else 1)
    assert all(max(rival["errors"].values()) <= 0.02 for rival in record["rivals"].values())
    # One for all the layers, the final norm, and the loss.
    assert len(graphs) == 3 * len(record["rivals"])


def test_the_packed_and_padded_batches_are_the_collators():
    transformers = pytest.importorskip("transformers")
    packed = batches.packed_row(16384, 64, 1024, 100, CPU)
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    expected = collator([{"input_ids": each} for each in packed.documents])
    torch.testing.assert_close(packed.tuned_inputs, {name: expected[name] for name in packed.tuned_inputs})
    assert set(packed.inputs) == {"input_ids", "position_ids", "labels"} and expected["labels"].shape == (1, 16384)
    assert all(64 <= len(each) <= 1024 for each in packed.documents)

    padded = batches.padded_rows(16, 1024, 100, CPU)
    mask = padded.inputs["attention_mask"].bool()
    assert mask.shape == (16, 1024) and mask.sum() == 8192 and (mask.int().diff() <= 0).all()
    assert torch.equal(padded.inputs["input_ids"][mask], torch.cat(padded.documents))
    assert torch.equal(padded.inputs["labels"] == loss.IGNORED, ~mask)


@pytest.mark.parametrize("place", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_peers_flash_attention_matches_a_mask(place):
    tensors = [torch.randn(1, 40, heads, 64).bfloat16().transpose(1, 2).requires_grad_() for heads in (4, 2, 2)]
    offsets, results = torch.tensor([0, 7, 30, 40], dtype=torch.int32), []
    for device in ("cpu", place):
        moved = [each.to(device) for each in tensors]
        options = {"scaling": 0.1, "cu_seq_lens_q": offsets.to(device), "max_length_q": 23}
        out, _ = model_rivals.varlen_attention(None, *moved, None, **options)
        results.append([out, *torch.autograd.grad(out.square().sum(), moved)])
    for expected, actual in zip(*results, strict=True):
        assert actual.shape == expected.shape
        assert actual.is_meta or accuracy.relative_error(actual.cpu(), expected.double()) < 0.02


def test_forcing_the_portable_kernels_turns_the_hopper_matmul_off(monkeypatch):
    monkeypatch.setattr(_gemm, "compute_capability", lambda _device: (9, 0))
    on_hopper = SimpleNamespace(is_cuda=True, dtype=torch.bfloat16, device=None)
    step = Step(lambda _iteration: _gemm.has_epilogue_kernels(on_hopper))
    assert not scenes.on_portable_kernels(step).run(0) and step.run(0)
    with pytest.raises(RuntimeError, match="portable kernels were forced"):
        scenes.on_portable_kernels(Step(lambda _iteration: hopper.Matmul.launch())).run(0)


def test_only_the_long_part_of_a_call_counts_as_waiting():
    assert profiling.waiting_ms([(0, 10), (2000, 2500), (100, 1130), (200, 900)]) == pytest.approx(1.47)


@pytest.mark.gpu
def test_host_time_leaves_out_waits_and_launches_are_counted():
    x = torch.ones(1, device="cuda")

    def run(_iteration):
        torch.cuda._sleep(200_000_000)
        time.sleep(0.01)
        return [x.neg().item() for _ in range(5)]

    record = profiling.host_work(Step(run), x.device)
    # The sleep, and five kernels with a copy each.
    assert record["launches"] == 11 and 10 <= record["host_ms"] < 30


def test_wrong_tpembed_fails_the_run_and_is_not_timed(tmp_path, monkeypatch):
    right = tpembed.functional.swiglu
    monkeypatch.setattr(tpembed.functional, "swiglu", lambda x: 1.05 * right(x))
    out = tmp_path / "results.json"
    assert main([*SMOKE, "--only", "swiglu", "mlp T", "--out", str(out)]) == 1
    swiglu, mlp = records.read(out)["cases"].values()
    assert "WrongResult" in swiglu["not_run"]["tpembed"]
    assert set(swiglu["rivals"]) == {"eager", "floor"}
    assert "eager" in mlp["rivals"]


def test_a_run_replaces_only_its_own_cases_and_refuses_another_gpu(tmp_path):
    out = tmp_path / "results.json"
    main([*SMOKE, "--only", "mlp T", "--out", str(out)])
    first = records.read(out)["cases"]
    main([*SMOKE, "--only", "swiglu", "--out", str(out)])
    merged = records.read(out)
    assert [name.split()[0] for name in merged["cases"]] == ["swiglu", "mlp"]
    assert all(merged["cases"][name] == case for name, case in first.items())

    records.write(out, merged | {"gpu": "Another GPU"})
    with pytest.raises(SystemExit):
        main([*SMOKE, "--out", str(out)])
    assert records.read(out)["cases"] == merged["cases"]


def test_an_interrupted_run_keeps_its_finished_cases(tmp_path, monkeypatch):
    def interrupt(*_args):
        raise KeyboardInterrupt

    monkeypatch.setattr(loss, "build", interrupt)
    out = tmp_path / "results.json"
    with pytest.raises(KeyboardInterrupt):
        main([*SMOKE, "--only", "swiglu", "loss", "--out", str(out)])
    assert [name.split()[0] for name in records.read(out)["cases"]] == ["swiglu"]


@pytest.mark.parametrize("options", [["--only", "typo"], ["--only", "swiglu", "--rivals", "typo"], ["--rounds", "0"]])
def test_options_that_would_measure_nothing_are_refused(options):
    with pytest.raises(SystemExit, match="2"):
        main(["--smoke", *options])


def test_broken_peers_are_recorded_and_the_rest_are_timed():
    def missing():
        raise ModuleNotFoundError("No module named 'peer'")

    def fails_once_timed():
        results = [(EXPECTED,)]
        return Step(lambda _iteration: results.pop())

    rivals = {
        "missing": missing,
        "flaky": fails_once_timed,
        "nan": giving(EXPECTED * torch.nan),
        "misshapen": giving(EXPECTED[None]),
        "coarse": giving(1.1 * EXPECTED),
        "tpembed": giving(EXPECTED),
    }
    record = run_rivals(rivals)
    assert set(record["not_run"]) == {"missing", "flaky", "nan", "misshapen"}
    assert record["not_run"]["missing"] == "ModuleNotFoundError: No module named 'peer'"
    assert set(record["rivals"]) == {"coarse", "tpembed"}
    assert record["rivals"]["coarse"]["errors"] == {"output": pytest.approx(0.1)}


def test_slow_rivals_run_only_on_request():
    slow = {"tuned": giving(EXPECTED)}
    assert "--slow" in run_rivals({}, slow)["not_run"]["tuned"]
    assert "tuned" in run_rivals({}, slow, slow=True)["rivals"]


def test_inputs_are_restored_before_each_sample():
    restores = []
    run_rivals({"peer": lambda: dataclasses.replace(giving(EXPECTED)(), restore=lambda: restores.append(1))})
    assert len(restores) == 3


def test_rivals_take_turns_behind_changing_neighbours():
    order = list(timing.turns("abcde", rounds=6))
    assert all(sorted(order[start : start + 5]) == list("abcde") for start in range(0, 30, 5))
    assert len(set(order[::5])) > 2
    assert {("a", "b"), ("b", "a")} <= set(pairwise(order))


def test_chunks_change_neither_the_reference_nor_the_error(monkeypatch):
    torch.manual_seed(0)
    x, weight, upstream, labels = torch.randn(10, 4), torch.randn(7, 4), torch.randn(10), torch.randint(7, (10,))
    whole = accuracy.fp64_forward_backward(loss.token_losses, x, [weight], upstream, [labels])
    monkeypatch.setattr(accuracy, "REFERENCE_TOKENS", 3)
    monkeypatch.setattr(accuracy, "COMPARED_ELEMENTS", 3)
    chunked = accuracy.fp64_forward_backward(loss.token_losses, x, [weight], upstream, [labels])
    torch.testing.assert_close(chunked, whole)
    assert accuracy.relative_error(1.25 * whole[1], whole[1]) == pytest.approx(0.25)


def test_ids_are_as_skewed_as_text():
    torch.manual_seed(0)
    ids = data.skewed_ids(8192, 128256, CPU)
    assert 0.78 < (ids < 128256 // 8).double().mean() < 0.87
    assert 0.05 < Counter(ids.tolist()).most_common(1)[0][1] / len(ids) < 0.10


@pytest.mark.parametrize(("gpu", "name"), [("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA A100-SXM4-40GB", "a100")])
def test_results_are_named_after_the_gpu(gpu, name):
    assert environment.default_results_path(gpu).name == f"{name}.json"


def test_a_peer_far_behind_stops_early_but_ours_and_the_only_fp8_peer_do_not(monkeypatch):
    times = {"tpembed": 9.0, "fast": 2.0, "close": 2.2, "far": 5.0, "peer (fp8)": 7.0}
    pending, taken = list(times), Counter()

    def make_sampler(*_args):
        name = pending.pop(0)
        return lambda: taken.update([name]) or times[name]

    monkeypatch.setattr(timing, "make_sampler", make_sampler)
    workload = Workload(lambda: {"output": EXPECTED}, dict.fromkeys(times, giving(EXPECTED)))
    Harness(CPU, rounds=9).run(Case("toy", "Toy", lambda _device: workload, max_rounds=6))
    assert taken == dict.fromkeys(times, 6) | {"far": 3}


def test_only_the_fp8_setting_gets_the_fp8_tolerance():
    record = run_rivals({name: giving(1.1 * EXPECTED) for name in ("tpembed", "tpembed (fp8)")})
    assert (list(record["rivals"]), list(record["not_run"])) == (["tpembed (fp8)"], ["tpembed"])


def test_a_gpu_without_fp8_is_no_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "has_fp8", lambda _device: False)
    out = tmp_path / "results.json"
    assert main([*SMOKE, "--only", "mlp T", "--out", str(out)]) == 0
    (case,) = records.read(out)["cases"].values()
    assert case["not_run"] == dict.fromkeys(["tpembed (fp8)", "floor (fp8)"], records.NO_FP8)


def test_half_of_the_labels_are_ignored_at_the_sequences_starts():
    ignored = loss.ignore_prompts(torch.zeros(16384, dtype=torch.long)).view(8, -1) == loss.IGNORED
    assert ignored.sum() == 8192
    assert ignored[:, 0].all() and (ignored.diff().sum(1) == 1).all()


def test_ligers_patches_reach_no_other_rival(monkeypatch):
    modeling = pytest.importorskip("transformers.models.llama.modeling_llama")
    stock, ropes = dict(vars(modeling)), []

    def rope(q, k, *_args):
        ropes.append(q)
        return q, k

    def patch(model):
        modeling.apply_rotary_pos_emb, modeling.LlamaRMSNorm, modeling.LlamaMLP = rope, None, None

    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", SimpleNamespace(apply_liger_kernel_to_llama=patch))
    rivals = whole_step.build(TINY_LLAMA, CPU, batch=partial(batches.whole_rows, 1, 4)).rivals
    rivals["Liger"]().run(0)
    rivals["eager"]().run(0)
    assert len(ropes) == TINY_LLAMA.layers
    assert all(getattr(modeling, name) is value for name, value in stock.items())


def test_the_warm_up_keeps_to_the_chosen_cases_and_rivals():
    names = [case.name for case in all_cases(smoke=False)]
    planned = {name for job in warm_up.plan(names, []) for name in job.cases}
    assert planned == {name for name in names if not name.startswith("keyed")}
    assert warm_up.plan(names[-1:], ["liger (default)", "eager"]) == [("Liger", names[-1:])]


def test_a_rehearsal_runs_the_chosen_rivals_once_and_outlives_a_broken_one():
    calls = []
    rivals = {name: lambda name=name: Step(lambda _iteration: calls.append(name)) for name in ("peer", "other")}
    workload = Workload(dict, {"peer (broken)": lambda: 1 / 0} | rivals)
    Harness(CPU, rivals=["peer"]).rehearse(Case("toy", "Toy", None, rehearsal=lambda _device: workload))
    assert calls == ["peer"]


@pytest.mark.slow
@pytest.mark.ranks
def test_dedupe_and_training_join_the_same_file(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    curves, train = [], convergence._train
    monkeypatch.setattr(convergence, "_train", lambda *args: curves.append(train(*args)) or curves[-1])
    out = tmp_path / "results.json"
    main([*SMOKE, "--only", "swiglu", "--out", str(out)])
    assert main(["--smoke", "--only", "dedupe", "convergence", "--out", str(out)]) == 0
    results = records.read(out)
    assert len(results["cases"]) == 1

    traffic = results["dedupe"]
    assert traffic["plain"]["bytes"] == 8192 * traffic["width"] * 2
    assert traffic["dedupe"]["bytes"] == traffic["distinct"] * traffic["width"] * 2 <= traffic["plain"]["bytes"] / 4

    in_bf16, in_fp8, other_seed, _ = curves
    assert len(in_bf16) == convergence.SMOKE.steps
    assert in_bf16 != in_fp8 == pytest.approx(in_bf16, rel=1e-3)
    assert other_seed != pytest.approx(in_bf16, rel=1e-3)
    bf16, fp8 = ([run["held_out_loss"] for run in runs] for runs in results["convergence"]["runs"].values())
    assert bf16 != fp8 == pytest.approx(bf16, rel=1e-3)
    assert abs(bf16[1] - bf16[0]) > abs(fp8[0] - bf16[0])
    gap = sum(fp8) / sum(bf16) - 1

    rendered = page.render(results)
    assert f"| Held-out text, all seeds | {sum(bf16) / 2:.4f} | {sum(fp8) / 2:.4f} | {gap:+.2%} |" in rendered
    assert f"| {8192 / traffic['distinct']:.2f}{TIMES} |" in rendered
    assert f"{gap:+.2%}" in headline.render(results)


def test_training_reads_no_text_twice():
    assert len(convergence.split_batches(text.training_text(), convergence.FULL)[0]) == 300
    training, held_out = convergence.split_batches(bytes(range(256)), convergence.SMOKE)
    windows = torch.cat([training, held_out]).flatten(0, 1).byte().numpy()
    assert len({window.tobytes() for window in windows}) == len(windows)
    with pytest.raises(ValueError, match="one pass needs"):
        convergence.split_batches(b"too short" * 1000, convergence.FULL)


def summed_bytes(shape, tokens, splits):
    """A reduce-scatter and an all-gather each count as half an all-reduce. Small ones, as of the loss, are left out."""
    sizes = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            if function.namespace == "c10d":
                whole = max((each for each in tree_leaves(args) if torch.is_tensor(each)), key=torch.numel)
                if whole.dtype == torch.bfloat16 and whole.ndim > 1:
                    sizes.append(whole.nbytes * (1 if function.__name__.startswith("allreduce") else 0.5))
            return function(*args, **(kwargs or {}))

    model = tpembed.parallelize(shape.build(CPU, torch.bfloat16), tpembed.init_mesh())
    ids = torch.arange(tokens)[None]
    # The first call also compares the replicated weights.
    model(input_ids=ids)
    with Counting(), overlapping() if splits else nullcontext():
        model(input_ids=ids, labels=ids).loss.backward()
    return sum(sizes)


@pytest.mark.ranks
@pytest.mark.parametrize("splits", [False, True])
def test_the_cost_model_counts_the_bytes_that_a_step_sums(splits):
    pytest.importorskip("transformers")
    shape = dataclasses.replace(TINY_LLAMA, kv_heads=2)
    modelled = cost_model.rank_cost(shape, tokens=12, sequence=12, tp=2).summed_bytes
    assert run_ranks(summed_bytes, 2, args=[shape, 12, splits], device_type="cpu") == [modelled] * 2


def sharded_steps(folder):
    with mock.patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        rivals = ["tpembed", "eager", "compile (layers, seq"]
        return main(
            ["--smoke", "--rounds", "1", "--rivals", *rivals, "--out", str(folder / f"{os.environ['RANK']}.json")]
        )


@pytest.mark.slow
@pytest.mark.ranks
def test_on_real_ranks_every_rival_computes_the_same_sharded_step(tmp_path):
    pytest.importorskip("transformers")
    assert run_ranks(sharded_steps, 2, args=[tmp_path], device_type="cpu") == [0, 0]
    (file,) = tmp_path.iterdir()
    cases = records.read(file)["cases"]
    assert list(cases) == ["tp tiny TP=2 T=2x16", "tp tiny uneven TP=2 T=2x16"]
    for case in cases.values():
        assert len(case["rivals"]) == 7 and not case["not_run"] and "modelled" not in case["heading"]
        assert all(max(rival["errors"].values()) <= 0.02 for rival in case["rivals"].values())


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_link_takes_the_other_ranks_to_hold_the_same(place):
    group = link.mesh_of(4, torch.device(place)).get_group()
    for dtype, length in ((torch.bfloat16, 100_000), (torch.uint8, 3)):
        own = torch.randint(100, (length,), device=place).to(dtype)
        whole, part = own.new_zeros(4 * length), torch.zeros_like(own)
        group.all_gather_single(whole, own).wait()
        assert torch.equal(whole, own.repeat(4))
        whole[length:] = 0
        group.reduce_scatter_single(part, whole).wait()
        group.allreduce([part]).wait()
        assert torch.equal(part, own)
    # Within a sixth of the published times that its docstring names.
    modelled = [link.all_reduce_ns(size << 20, 8) / 1e3 for size in (16, 32, 64)]
    assert modelled == pytest.approx([115, 196, 322], rel=1 / 6)


@pytest.mark.parametrize(("family", "heads", "kv_heads"), [("llama", 8, 8), ("qwen2", 28, 4)])
def test_gradients_stay_small_through_many_layers_on_the_link(family, heads, kv_heads):
    pytest.importorskip("transformers")
    shape = dataclasses.replace(
        TINY_LLAMA, family=family, layers=32, heads=heads, kv_heads=kv_heads, head_dim=4, tied=False
    )
    rivals = tensor_parallel.build(shape, link.mesh_of(8, CPU), CPU, (2, 16), is_checked=False).rivals
    for name in ("tpembed (sequence_parallel=False)", "tpembed", "eager", "eager (sequence parallel)"):
        with overlapping():
            _, *grads = rivals[name]().run(0)
        assert all(0 < each.to_local().abs().max() < 1 for each in grads), name


def test_the_timeline_tells_hidden_from_exposed_traffic():
    kernels = [(0, 3000, "matmul"), (2000, 7000, "ncclDevKernel_AllGather"), (9000, 10000, "norm")]
    lines = timeline.render([timeline.Kernel(*each) for each in kernels]).splitlines()
    assert lines[1].split()[2:] == ["3.00", "1.00", "4.00", "2.00"]
    assert lines[-1].split() == ["4.00", "ms", "exposed,", "1", "times,", "after", "matmul"]


def test_reports_show_a_loss_and_both_fp8_ratios_and_keep_the_rest_of_the_page(tmp_path):
    ours = {"tpembed": timed(2.0), "tpembed (fp8)": timed(0.5), "floor": timed(0.05), "floor (fp8)": timed(0.02)}
    peers = {"fast": timed(1.0), "slow": timed(40.0), "other (fp8)": timed(0.75)}
    case = {"heading": "Toy & co", "rivals": ours | peers, "not_run": {"absent": "not installed"}}
    rivals = {"tpembed": timed(2.0), "compile (a)": timed(1.0), "compile (b)": timed(3.0), "eager": timed(4.0)}
    rivals["tpembed"]["timeline"] = timeline.totals([timeline.Span(0, 1500, timeline.EXPOSED, "matmul")])
    step = {"heading": "Steps", "rivals": rivals, "not_run": {}}
    file, page_file, readme, chart = (tmp_path / name for name in ("results.json", "page.md", "README.md", "chart.svg"))
    cases, caches = {"toy T=1": case, "loop toy": step}, {"No cache": 0.05}
    records.write(file, {"gpu": "Some GPU", "versions": {"torch": "9.9"}, "cases": cases, "launch_caches": caches})
    for target in (page_file, readme):
        target.write_text(f"above\n{START}\nstale\n{END}\nbelow\n")
    report.main([str(file), "--page", str(page_file), "--readme", str(readme), "--chart", str(chart)])
    details, summary = (target.read_text(encoding="utf-8").replace(TIMES, "x") for target in (page_file, readme))
    for written in (details, summary):
        assert written.startswith(f"above\n{START}\n") and written.endswith(f"\n{END}\nbelow\n")
        assert "stale" not in written
    assert "Some GPU, with torch 9.9" in details
    assert "| toy T=1 | tpembed | 2.000 ms | fast, 1.000 ms | 0.50x (slower) | 50.0 µs |" in details
    assert "| toy T=1 | tpembed (fp8) | 0.500 ms | fast, 1.000 ms | 2.00x | 20.0 µs |" in details
    assert "| toy T=1 | tpembed (fp8) | 0.500 ms | other (fp8), 0.750 ms | 1.50x | 20.0 µs |" in details
    assert "| slow | 40.00 ms | 20% | 3 MiB | 2.0e-03 |" in details
    assert "| loop toy | 0.0 µs | 0.0 µs | 1.500 ms | 0.0 µs |" in details and "| No cache | 50.0 µs |" in details
    assert "- absent, in toy: not installed" in details
    assert "| Toy & co | 0.50x, **slower** | fp8, against bf16: 2.00x<br>fp8, against other: 1.50x |" in summary
    assert "absent;" in summary

    leading = "| toy, with clipping and AdamW | 2.000 ms | compile (a), 1.000 ms | 0.50x (slower) | 3 MiB | 3 MiB |"
    assert details.index(leading) < details.index("### Steps") < details.index("### Toy & co")
    drawn = ElementTree.parse(chart)
    *_, eager, compiled, ours = (float(dot.attrib["cx"]) for dot in drawn.findall("{*}circle"))
    assert compiled - ours == pytest.approx(2 * (ours - eager)) and eager < ours
    assert [each.attrib["fill"] for each in drawn.findall("{*}text") if each.text == f"0.50{TIMES}"] == [SLOWER]

    page_file.write_text("no markers")
    with pytest.raises(SystemExit, match="2"):
        report.main([str(file), "--page", str(page_file)])


def test_the_docs_and_the_chart_show_the_committed_results():
    def is_shown(file):
        expected = report.contents(records.read(file), report.PAGE, report.README, report.CHART)
        return all(path.read_text(encoding="utf-8") == content for path, content in expected.items())

    assert any(map(is_shown, environment.RESULTS_DIRECTORY.glob("*.json"))), (
        "run python -m benchmarks.report benchmarks/results/<gpu>.json"
    )
    assert cost_model.render() in cost_model.PAGE.read_text(encoding="utf-8"), "run python -m benchmarks.cost_model"
