"""Writes results.md, results.json and results.svg."""

import dataclasses
import json
import os
import platform
from importlib.metadata import version

from llvmlite.binding import get_host_cpu_name

from .figures import TOKENS_OUT, Outcome
from .options import Options
from .plot import write_plot


def write_report(outcomes: list[Outcome], options: Options) -> str:
    machine = f"{get_host_cpu_name()}, {platform.platform()}, {os.cpu_count()} logical cores"
    versions = {name: version(name) for name in ("selfright", "torch", "transformers")}
    scenarios = {
        outcome.name: {
            "rows": [{**dataclasses.asdict(row), "medians": row.medians()} for row in outcome.rows],
            "ratios": outcome.ratio_values(),
        }
        for outcome in outcomes
    }
    record = {"machine": machine, "versions": versions, "options": vars(options), "scenarios": scenarios}
    (options.out / "results.json").write_text(json.dumps(record, indent=1, default=str) + "\n")

    software = ", ".join(f"{name} {number}" for name, number in versions.items())
    method = f"Rounds: {options.rounds}. Figures are medians, with the range in brackets."
    report = "\n\n".join([f"# Benchmark\n\n{machine}; {software}. {method}", *map(_section, outcomes)]) + "\n"
    (options.out / "results.md").write_text(report)
    write_plot(outcomes, options.out / "results.svg")
    return report


def _section(outcome: Outcome) -> str:
    parts = [f"## {outcome.name}", outcome.about]
    if not outcome.rows:
        parts.append("Not run: it needs a server that --servers leaves out, --tiny-model or --vllm-python.")
    if outcome.best_rows():
        parts.append(_table(outcome))
    notes = [f"- {name}: **{value:.2f}**" for name, value in outcome.ratio_values().items()]
    notes += [f"- {row.label} **failed**: {row.error}" for row in outcome.rows if row.error]
    if len({count for row in outcome.rows for count in row.values(TOKENS_OUT)}) > 1:
        notes.append("- **Replies differed in length**, so these rows did not do the same work.")
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def _table(outcome: Outcome) -> str:
    rows = [row for row in outcome.rows if row.rounds and not row.error]
    headings = list(dict.fromkeys([outcome.headline, *(name for row in rows for name in row.medians())]))
    best = outcome.best_rows()
    lines = [["", *headings], ["---", *["---:"] * len(headings)]]
    for row in rows:
        medians, spread = row.medians(), row.values(outcome.headline)
        cells = [_number(medians[heading]) if heading in medians else "" for heading in headings]
        if len(spread) > 1:
            cells[0] += f" [{_number(min(spread))} to {_number(max(spread))}]"
        has_rivals = sum(other.group == row.group for other in rows) > 1
        lines.append([f"{row.label}, best" if has_rivals and best[row.group] is row else row.label, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
