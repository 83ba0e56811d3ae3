"""The generated part of the README: every speed-up, grouped by the kind of work."""

from collections.abc import Sequence

from benchmarks import records
from benchmarks.records import OURS, Results
from benchmarks.report.markdown import MISSING, TIMES, is_slower, paragraph, table
from benchmarks.report.page import NEVER_RUN
from benchmarks.report.steps import is_step
from benchmarks.report.studies import mean_losses

DEFAULT = ""


def speedups(results: Results) -> dict[str, dict[str, list[float]]]:
    """Each case's speed-up, by kind of work and then by our setting. Whole steps come first."""
    kinds: dict[str, dict[str, list[float]]] = {}
    for _, case in sorted(reversed(results["cases"].items()), key=lambda item: not is_step(item[0])):
        for ours, peer, speedup in records.comparisons(case):
            setting = ours.removeprefix(OURS).strip(" ()")
            if records.is_fp8(ours):
                setting += f", against {peer.split()[0] if records.is_fp8(peer) else 'bf16'}"
            kinds.setdefault(case["heading"], {}).setdefault(setting, []).append(speedup)
    return kinds


def span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:.2f}" for value in (min(values), max(values)))) + TIMES


def render(results: Results) -> str:
    rows = (
        [
            kind,
            _cell(settings[DEFAULT]) if DEFAULT in settings else MISSING,
            "<br>".join(f"{setting}: {_cell(values)}" for setting, values in settings.items() if setting != DEFAULT),
        ]
        for kind, settings in speedups(results).items()
    )
    introduction = f"Speed-up over the fastest peer in the same run, on one {results['gpu']}. Above 1 is faster."
    return "\n\n".join([paragraph(introduction), table(["Work", "Default", "With an option"], rows), _notes(results)])


def _cell(values: Sequence[float]) -> str:
    slower = sum(map(is_slower, values))
    if not slower:
        return span(values)
    return f"{span(values)}, **slower{f' in {slower} of {len(values)}' if slower < len(values) else ''}**"


def _notes(results: Results) -> str:
    sentences = []
    if convergence := results.get("convergence"):
        bf16, fp8 = mean_losses(convergence, "held_out_loss")
        sentences.append(
            f"After {convergence['steps']} steps, a small model's held-out loss in fp8 is {fp8 / bf16 - 1:+.2%} from "
            f"bf16's, over {len(convergence['runs']['fp8'])} seeds."
        )
    if dedupe := results.get("dedupe"):
        share = dedupe["dedupe"]["bytes"] / dedupe["plain"]["bytes"]
        sentences.append(f"On real text, `dedupe=True` exchanges {share:.0%} of the embedding's bytes.")
    cases = results["cases"].values()
    absent = [f"{rival}; " for rival in dict.fromkeys(rival for case in cases for rival in case["not_run"])]
    sentences.append(f"Not run, in some cases or in all: {''.join(absent)}{NEVER_RUN}.")
    return paragraph(" ".join(sentences))
