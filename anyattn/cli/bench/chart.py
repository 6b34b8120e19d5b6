"""Draws a run's speed-ups."""

import textwrap
from pathlib import Path

import matplotlib
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from anyattn.cli.bench.report import Record, best_peer, one_line, over_padded, speedup
from anyattn.cli.bench.rows import OURS


def check_format(path: Path) -> None:
    if path.suffix and path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot must name a picture, such as chart.svg or chart.png, got {path}")


@matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "anyattn", "text.parse_math": False})
def draw(run: Record, path: Path) -> None:
    """One bar a row of the first seed: forward + backward over the best peer, or a whole step over padded `sdpa`."""
    rows = [row for row in run["rows"] if row["seed"] == run["rows"][0]["seed"]]
    if run["suite"] == "steps":
        label = "A whole step's time on padded sdpa over that with unpad_model"
        bars = sorted((ratio, row["name"], "") for row in rows if (ratio := over_padded(row, OURS)))
    else:
        label = "The best peer's time over anyattn's, forward + backward"
        bars = sorted(
            (ratio, row["name"], peer[0])
            for row in rows
            if (ratio := speedup(row, "both")) and (peer := best_peer(row, "both"))
        )
    if not bars:
        raise ValueError("no row has both anyattn's and a peer's time, so there is nothing to draw")
    ratios, names, peers = zip(*bars)
    figure = Figure(figsize=(8, 1.2 + 0.27 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(
        [*map(one_line, names)], ratios, color=["#2a78b5" if ratio >= 1 else "#c8603c" for ratio in ratios]
    )
    axes.bar_label(
        drawn, [f"{ratio:.2f}x {one_line(peer)}" for ratio, peer in zip(ratios, peers)], padding=4, fontsize=9
    )
    axes.axvline(1, color="#444444", linewidth=0.8, linestyle="--", zorder=0)
    axes.set(xlim=(0, 1.35 * max(ratios)), xlabel=label)
    axes.set_title(textwrap.fill(one_line(run["machine"]["device"]), 70), loc="left")
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)
