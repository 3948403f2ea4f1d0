"""A race's results as Markdown, which reads well in a terminal and pastes into the docs."""

from bench.peers import GRADES
from bench.results import Results, Row


def report(results: Results) -> str:
    rows = sorted(results.rows, key=lambda row: (GRADES.index(row.grade), row.ours))
    speeds = [
        [row.grade, row.label, *_fidelity(row), *(_rate(row, w) for w in results.workloads)] for row in rows
    ]
    parts = [
        f"{results.model} on {results.processor}, {results.threads} threads. Median tokens/s (rounds run).",
        table(["class", "engine", "KL", "top-1", *results.workloads], speeds, text_columns=2),
    ]
    leads = [[row.label, *(_lead(results, row, w) for w in results.workloads)] for row in rows if row.ours]
    if any(any(cells[1:]) for cells in leads):
        parts.append(
            "Ratio to the fastest peer of the same class or a stricter one, as the median over rounds."
        )
        parts.append(table(["engine", *results.workloads], leads, text_columns=1 + len(results.workloads)))
    parts += [f"Skipped {name}: {reason}." for name, reason in results.skipped.items()]
    parts += [f"Failed {name}: {reason}" for name, reason in results.failed.items()]
    return "\n\n".join(parts)


def _fidelity(row: Row) -> list[str]:
    return [f"{row.fidelity['kl']:.1e}", f"{row.fidelity['top1']:.2%}"] if row.fidelity else ["", ""]


def _rate(row: Row, workload: str) -> str:
    rate = row.rate(workload)
    return "" if rate is None else f"{rate:.{0 if rate >= 10 else 1}f} ({len(row.rates[workload])})"


def _lead(results: Results, row: Row, workload: str) -> str:
    lead = results.lead(row, workload)
    return f"{lead[0]:.2f}x {lead[1].name}" if lead else ""


def table(header: list[str], rows: list[list[str]], text_columns: int) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: list[str]) -> str:
        padded = (
            cell.ljust(width) if i < text_columns else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, ["-" * width for width in widths], *rows]))
