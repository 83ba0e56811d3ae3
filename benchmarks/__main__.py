"""Times tpembed beside its peers, on one GPU. Exits with 1 if tpembed raises or gives a wrong result.

Under torchrun it times only the tensor-parallel steps, over all the ranks.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import torch
from torch.distributed.device_mesh import DeviceMesh

import tpembed
from benchmarks import convergence, dedupe, environment, launch_caches, records, warm_up
from benchmarks.cases import all_cases, tensor_parallel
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
    add("--timeline", action="store_true", help="print in detail where tensor-parallel steps leave traffic exposed")
    add("--smoke", action="store_true", help="tiny shapes on the CPU, to test the code; saved only with --out")
    add("--list", action="store_true", help="print the cases' names and exit")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return _run(parser, args, None)
    mesh = tpembed.init_mesh(device_type="cpu" if args.smoke else None)["tp"]
    with redirect_stdout(StringIO() if mesh.get_local_rank() else sys.stdout):
        return _run(parser, args, mesh)


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace, mesh: DeviceMesh | None) -> int:
    listed = all_cases(args.smoke) if mesh is None else tensor_parallel.on_real_ranks(mesh, args.smoke)
    known = {case.name: case for case in listed}
    # These have no rivals to choose among.
    studies = [convergence.NAME, dedupe.NAME] + ([] if args.smoke else [launch_caches.NAME])
    names = [*known] if args.rivals or mesh is not None else [*known, *studies]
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
    path = args.out or (
        None if args.smoke else environment.default_results_path(gpu, 1 if mesh is None else mesh.size())
    )
    try:
        results = records.resume(path, gpu, versions) if path else records.Results(gpu=gpu, versions=versions, cases={})
    except ValueError as error:
        parser.error(str(error))

    # A model hands its backward pass to autograd's thread once a step. A layer timed alone would pay that every time.
    torch.autograd.set_multithreading_enabled(False)
    recorder = Recorder(results, path if mesh is None or mesh.get_local_rank() == 0 else None, list(known))
    cases = [name for name in chosen if name in known]
    warms_up = mesh is None and not (args.smoke or args.no_warm_up) and warm_up.has_spare_cores()
    jobs = warm_up.plan(cases, args.rivals) if warms_up else []
    # Training is not timed, so it can share the machine with the compilers.
    with warm_up.running(jobs, device, recorder.log):
        if convergence.NAME in chosen and environment.has_fp8(device):
            with recorder.measuring(convergence.NAME):
                recorder.add_study("convergence", convergence.measure(device, args.smoke))
        elif convergence.NAME in chosen:
            recorder.log(f"{convergence.NAME} not run: {records.NO_FP8}")
    harness = Harness(device, args.rounds, args.rivals, args.slow, recorder.log, args.timeline)
    for name in cases:
        with recorder.measuring(name):
            recorder.add_case(name, harness.run(known[name]))
    if launch_caches.NAME in chosen:
        with recorder.measuring(launch_caches.NAME):
            recorder.add_study("launch_caches", launch_caches.measure(device))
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
