"""Times tpembed beside its peers, in bf16 on one GPU. Exits with 1 if tpembed raises or gives a wrong result."""

import argparse
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import environment, records, report
from benchmarks.cases import all_cases
from benchmarks.harness import Harness


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="SUBSTRING", help="run the cases whose names hold one of these")
    add("--rivals", nargs="+", default=[], metavar="NAME", help="run the rivals whose names start with one of these")
    add("--out", type=Path, metavar="FILE", help="JSON file to merge into (default: benchmarks/results/<gpu>.json)")
    add("--rounds", type=int, default=Harness.rounds, help="samples of each rival (default: %(default)s)")
    add("--slow", action="store_true", help="add the rivals that autotune for minutes: LigerMLP, max-autotune")
    add("--smoke", action="store_true", help="tiny shapes on the CPU, to test the code; saved only with --out")
    add("--list", action="store_true", help="print the cases' names and exit")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    started = time.monotonic()

    def log(message: str) -> None:
        print(f"[{time.monotonic() - started:5.1f} s] {message}", flush=True)

    parser = make_parser()
    args = parser.parse_args(argv)
    known = {case.name: case for case in all_cases(args.smoke)}
    chosen = [name for name in known if not args.only or any(part in name for part in args.only)]
    if not chosen:
        parser.error(f"no case matches {args.only}; see --list")
    if args.list:
        print("\n".join(chosen))
        return 0
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not args.smoke and not torch.cuda.is_available():
        parser.error("no CUDA device; --smoke runs tiny shapes on the CPU")

    device = torch.device("cpu") if args.smoke else torch.device("cuda", torch.cuda.current_device())
    gpu, versions = environment.device_name(device), environment.versions()
    path = args.out or (None if args.smoke else environment.default_results_path(gpu))
    try:
        results = records.resume(path, gpu, versions) if path else records.Results(gpu=gpu, versions=versions, cases={})
    except ValueError as error:
        parser.error(str(error))

    # A model hands its backward pass to autograd's thread once a step. A layer timed alone would pay that every time.
    torch.autograd.set_multithreading_enabled(False)
    harness = Harness(device, args.rounds, args.rivals, args.slow, log)
    measured: dict[str, records.CaseRecord] = {}
    failures = []
    for name in chosen:
        log(name)
        try:
            record = harness.run(known[name])
        except Exception as error:
            traceback.print_exc()
            failures.append(f"{name}: {type(error).__name__}")
            continue
        failures += [f"{name}: {rival}: {why}" for rival, why in record["not_run"].items() if records.is_ours(rival)]
        if not record["rivals"] and not record["not_run"]:
            continue
        measured[name] = record
        log("  " + report.times_line(record))
        merged = results["cases"] | {name: record}
        # In the families' order, whichever cases ran first.
        results["cases"] = {key: merged[key] for key in [*known, *merged] if key in merged}
        if path:
            records.write(path, results)

    if not measured and not failures:
        parser.error(f"no rival matches {args.rivals}")
    log(f"done on {gpu}" + (f", saved in {path}" if path else ""))
    print(report.console_table(measured))
    for failure in failures:
        print(f"FAILED {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
