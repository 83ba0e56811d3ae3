"""Times tpembed beside its peers, on one GPU. Exits with 1 if tpembed raises or gives a wrong result."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import convergence, dedupe, environment, records, warm_up
from benchmarks.cases import all_cases
from benchmarks.harness import Harness
from benchmarks.recorder import Recorder
from benchmarks.report import console


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="SUBSTRING", help="run the cases whose names hold one of these")
    add("--rivals", nargs="+", default=[], metavar="NAME", help="run the rivals whose names start with one of these")
    add("--out", type=Path, metavar="FILE", help="JSON file to merge into (default: benchmarks/results/<gpu>.json)")
    add("--rounds", type=int, default=Harness.rounds, help="samples of each rival (default: %(default)s)")
    add("--slow", action="store_true", help="add the rivals that autotune for minutes, such as LigerMLP")
    add("--no-warm-up", action="store_true", help="do not compile in parallel first, as when the caches are full")
    add("--smoke", action="store_true", help="tiny shapes on the CPU, to test the code; saved only with --out")
    add("--list", action="store_true", help="print the cases' names and exit")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    known = {case.name: case for case in all_cases(args.smoke)}
    # These two have no rivals to choose among.
    names = [*known] if args.rivals else [*known, convergence.NAME, dedupe.NAME]
    chosen = [name for name in names if not args.only or any(part in name for part in args.only)]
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
    recorder = Recorder(results, path, list(known))
    cases = [name for name in chosen if name in known]
    jobs = [] if args.smoke or args.no_warm_up or not warm_up.has_spare_cores() else warm_up.plan(cases, args.rivals)
    # Training is not timed, so it can share the machine with the compilers.
    with warm_up.running(jobs, device, recorder.log):
        if convergence.NAME in chosen and environment.has_fp8(device):
            with recorder.measuring(convergence.NAME):
                recorder.add_study("convergence", convergence.measure(device, args.smoke))
        elif convergence.NAME in chosen:
            recorder.log(f"{convergence.NAME} not run: {records.NO_FP8}")
    harness = Harness(device, args.rounds, args.rivals, args.slow, recorder.log)
    for name in cases:
        with recorder.measuring(name):
            recorder.add_case(name, harness.run(known[name]))
    if dedupe.NAME in chosen:
        with recorder.measuring(dedupe.NAME):
            recorder.add_study("dedupe", dedupe.measure(device, args.smoke))
    for name, record in list(recorder.fresh["cases"].items()):
        if known[name].profiled:
            with recorder.measuring(f"{name}: host time and launches"):
                harness.profile(known[name], record)
                recorder.save()

    if args.rivals and not recorder.fresh["cases"] and not recorder.failures:
        parser.error(f"no rival matches {args.rivals}")
    recorder.log(f"done on {gpu}" + (f", saved in {path}" if path else ""))
    print(console.summary(recorder.fresh))
    for failure in recorder.failures:
        print(f"FAILED {failure}")
    return 1 if recorder.failures else 0


if __name__ == "__main__":
    sys.exit(main())
