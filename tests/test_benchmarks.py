"""The benchmarks' harness, cases and report, at tiny shapes on the CPU."""

import dataclasses
from collections import Counter
from itertools import pairwise

import pytest
import torch

import tpembed
from benchmarks import accuracy, data, environment, megatron_group, records, report, timing
from benchmarks.__main__ import main
from benchmarks.case import Case, Step, Workload
from benchmarks.cases import all_cases, loss
from benchmarks.harness import Harness

CPU = torch.device("cpu")
SMOKE = ["--smoke", "--rounds", "2", "--rivals", "tpembed", "eager", "floor"]
EXPECTED = torch.arange(1.0, 5.0, dtype=torch.float64)


@pytest.fixture(scope="module", autouse=True)
def global_state_restored():
    """The benchmarks are a program of their own: they open a fake process group and change autograd's threading."""
    with torch.autograd.set_multithreading_enabled(True):
        yield
    megatron_group.first_rank_of.cache_clear()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def giving(tensor):
    return lambda: Step(lambda _iteration: (tensor,))


def run_rivals(rivals, slow_rivals=None, **options):
    workload = Workload(lambda: {"output": EXPECTED}, rivals, slow_rivals or {})
    return Harness(CPU, rounds=3, **options).run(Case("toy", "Toy", lambda _device: workload))


def timed(ms):
    return {"ms": ms, "min_ms": 0.9 * ms, "max_ms": 1.1 * ms, "peak_bytes": 3 << 20, "errors": {"output": 0.002}}


def test_every_case_runs_and_matches_fp64(tmp_path, capsys):
    out = tmp_path / "results.json"
    assert main([*SMOKE, "--out", str(out)]) == 0
    results = records.read(out)
    assert results["versions"]["torch"] == torch.__version__
    assert list(results["cases"]) == [case.name for case in all_cases(smoke=True)]
    printed, rendered = capsys.readouterr().out, report.render(results)
    for name, case in results["cases"].items():
        assert not case["not_run"]
        assert name in printed and name in rendered
        assert 0 < case["rivals"]["tpembed"]["min_ms"] <= case["rivals"]["tpembed"]["ms"]
        assert max(case["rivals"]["tpembed"]["errors"].values()) <= 0.01
        assert max(case["rivals"]["eager"]["errors"].values()) <= 0.05


def test_wrong_tpembed_fails_the_run_and_is_not_timed(tmp_path, monkeypatch):
    right = tpembed.functional.swiglu
    monkeypatch.setattr(tpembed.functional, "swiglu", lambda x: 1.05 * right(x))
    out = tmp_path / "results.json"
    assert main([*SMOKE, "--only", "swiglu", "mlp", "--out", str(out)]) == 1
    swiglu, mlp = records.read(out)["cases"].values()
    assert "WrongResult" in swiglu["not_run"]["tpembed"]
    assert set(swiglu["rivals"]) == {"eager", "floor"}
    assert "eager" in mlp["rivals"]


def test_a_run_replaces_only_its_own_cases_and_refuses_another_gpu(tmp_path):
    out = tmp_path / "results.json"
    main([*SMOKE, "--only", "mlp", "--out", str(out)])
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


def test_report_shows_a_loss_and_keeps_the_rest_of_the_page(tmp_path):
    rivals = {"tpembed": timed(2.0), "tpembed (other)": timed(0.7), "floor": timed(0.05), "fast": timed(1.0)}
    case = {"heading": "Toy", "rivals": rivals | {"slow": timed(40.0)}, "not_run": {"absent": "not installed"}}
    file, page = tmp_path / "results.json", tmp_path / "page.md"
    records.write(file, {"gpu": "Some GPU", "versions": {"torch": "9.9"}, "cases": {"toy T=1": case}})
    page.write_text(f"above\n{report.START}\nstale\n{report.END}\nbelow\n")
    report.main([str(file), "--page", str(page)])
    text = page.read_text(encoding="utf-8")
    assert text.startswith(f"above\n{report.START}\n") and text.endswith(f"\n{report.END}\nbelow\n")
    assert "stale" not in text
    assert "Some GPU, with torch 9.9" in text
    assert "| toy T=1 | 2.000 ms | fast, 1.000 ms | 0.50x (slower) | 50.0 µs |" in text
    assert "| slow | 40.00 ms | 20% | 3 MiB | 2.0e-03 |" in text
    assert "- absent, in toy: not installed" in text
    assert report.with_results(text, records.read(file)) == text
    with pytest.raises(ValueError, match="needs a line"):
        report.with_results("no markers", records.read(file))


def test_the_docs_show_the_committed_results():
    files = list(environment.RESULTS_DIRECTORY.glob("*.json"))
    if not files:
        pytest.skip("no results are committed")
    page = report.PAGE.read_text(encoding="utf-8")
    assert any(report.with_results(page, records.read(file)) == page for file in files), (
        "run python -m benchmarks.report benchmarks/results/<gpu>.json"
    )
