"""The report, as Markdown for people and as JSON for programs."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

from .parts import Result

EXIT_CODES = {"pass": 0, "fail": 1, "incomplete": 3}

_MAX_DETAIL_LENGTH = 300
_REHEARSAL_NOTICE = (
    "**This was a rehearsal on a CPU, and says nothing about any GPU.** The Triton kernels ran in Triton's "
    "interpreter, for the kernels' checks and one served family. Other servers used the CPU's kernels. The "
    "faults were imitations, and the timed model was a small one."
)


@dataclass
class Report:
    source: str
    is_rehearsal: bool
    results: dict[str, Result]
    seconds: float = 0

    @property
    def verdict(self) -> str:
        statuses = {result.status for result in self.results.values()}
        if statuses & {"failed", "timed out"}:
            return "fail"
        return "incomplete" if "not run" in statuses else "pass"

    def save(self, folder: Path) -> None:
        document = {"version": 1, "verdict": self.verdict, **asdict(self)}
        (folder / "report.json").write_text(json.dumps(document, indent=1), encoding="utf-8")
        (folder / "report.md").write_text(self.markdown(), encoding="utf-8")

    def markdown(self) -> str:
        title = "Rehearsal of Selfright's GPU check" if self.is_rehearsal else "Selfright's GPU check"
        lines = [f"# {title}: {self.verdict.upper()}", ""]
        lines += [_REHEARSAL_NOTICE, ""] if self.is_rehearsal else []
        lines += [f"Source: {self.source}. The run took {self.seconds:.0f} s.", ""]
        lines += [_row("Part", "Result", "Checks passed", "Seconds", "Note"), _row(*["---"] * 5)]
        for each in self.results.values():
            passed = f"{sum(check.status == 'passed' for check in each.checks)} of {len(each.checks)}"
            lines.append(_row(each.name, each.status, passed, f"{each.seconds:.0f}", each.detail))
        for result in self.results.values():
            lines += _section(result)
        return "\n".join(lines) + "\n"


def _section(result: Result) -> list[str]:
    """A part's figures, and its checks that did not pass, grouped by their reason."""
    lines, names = [], defaultdict(list)
    for check in result.checks:
        lines += [f"- {name}: {value}" for name, value in check.figures.items()]
        if check.status != "passed":
            names[check.status, " ".join(check.detail.split())[:_MAX_DETAIL_LENGTH]].append(f"`{check.name}`")
    for (status, detail), each in names.items():
        shown = ", ".join(each[:3]) + (f" and {len(each) - 3} more" if len(each) > 3 else "")
        lines.append(f"- **{status}**, {shown}: {detail}")
    return ["", f"## {result.name}", "", *lines] if lines else []


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
