"""Draw the README's chart from a race's JSON: `python -m bench.chart race.json race.svg`."""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.results import Results

_OURS, _PEER, _INK, _FAINT, _WARNING = "#1f6feb", "#b6bfc9", "#1f2328", "#59636e", "#c2410c"
_NOTICEABLE_TOP1 = 0.95  # below this, more than one token in twenty is not the model's own first choice


def draw(results: Results, path: Path) -> None:
    """Sampled tokens/s as bars, fastest first, with each engine's top-1 agreement in a column beside them."""
    bars = [(rate, row) for row in results.rows if (rate := row.rate("sampled")) is not None]
    if not bars:
        raise ValueError("the race has no results for the sampled workload")
    bars.sort(key=lambda bar: -bar[0])

    figure = Figure(figsize=(9, 0.9 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    axes.set_axis_off()
    axes.set(xlim=(0, 1.08 * bars[0][0]), ylim=(len(bars) - 0.5, -1.5))
    beside = axes.get_yaxis_transform()  # x as a share of the axes, y in rows

    for y, (rate, row) in enumerate(bars):
        color, weight = (_OURS, "bold") if row.ours else (_INK, "normal")
        axes.barh(y, rate, height=0.7, color=_OURS if row.ours else _PEER)
        axes.text(-0.015, y, row.label, transform=beside, ha="right", va="center", color=color, weight=weight)
        axes.text(rate, y, f" {rate:.0f}", va="center", color=color, weight=weight)
        if row.fidelity:
            top1 = row.fidelity["top1"]
            color = _WARNING if top1 < _NOTICEABLE_TOP1 else color
            axes.text(
                1.17, y, f"{top1:.2%}", transform=beside, ha="right", va="center", color=color, weight=weight
            )

    axes.text(0, -1, "tokens per second", va="center", color=_FAINT)
    if any(row.fidelity for _, row in bars):
        axes.text(1.17, -1, "same top token as fp32", transform=beside, ha="right", va="center", color=_FAINT)
    title = f"Sampling one stream from {results.model} ({results.processor}, {results.threads} threads)"
    figure.suptitle(title, color=_INK, weight="bold")

    # A fixed salt and no date make the same results give the same file; white keeps it legible on dark pages.
    with matplotlib.rc_context({"svg.hashsalt": "race"}):
        figure.savefig(
            path, dpi=150, facecolor="white", bbox_inches="tight", pad_inches=0.2, metadata={"Date": None}
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.chart", description="Draw a race's sampled workload."
    )
    parser.add_argument("results", type=Path, help="written by `python -m bench.race --json`")
    parser.add_argument("chart", type=Path, help="the .svg or .png to write")
    args = parser.parse_args()
    try:
        draw(Results.load(args.results), args.chart)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
