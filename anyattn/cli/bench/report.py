"""Tables of results, in Markdown that also reads well in a terminal.

A run is `{"suite", "command", "machine", "rows"}`, and "backend" if it had a filter. A row is
`{"name", "seed", "results", "recorded"}`, whose last two map a contender to its figures: milliseconds under "forward"
and "both", or a message under "error".
"""

import statistics
from collections.abc import Iterable
from typing import Any

from anyattn.cli.bench import recorded
from anyattn.cli.bench.rows import OURS
from anyattn.cli.bench.workloads import HEADLINE

Record = dict[str, Any]
PASSES = {"forward": "forward", "both": "forward + backward"}


def best_peer(row: Record, step: str, with_recorded: bool = True) -> tuple[str, float] | None:
    peers = {name: figures for name, figures in row["results"].items() if name != OURS}
    if with_recorded:
        peers |= {f"{name} (recorded)": figures for name, figures in row["recorded"].items()}
    times = {name: figures[step] for name, figures in peers.items() if step in figures}
    return min(times.items(), key=lambda item: item[1], default=None)


def speedup(row: Record, step: str, with_recorded: bool = True) -> float | None:
    """The best peer's time over anyattn's."""
    peer, time = best_peer(row, step, with_recorded), row["results"][OURS].get(step)
    return peer[1] / time if peer and time else None


def progress(row: Record) -> str:
    """Everything about one row, for the terminal."""
    verdict = f": {_ratios(row)} the best peer" if _ratios(row) else ""
    lines = [f"{row['name']}, seed {row['seed']}{verdict}"]
    for name, figures in row["results"].items():
        extras = [f"{figures['megabytes']:.0f} MiB"] if "megabytes" in figures else []
        extras += [f"packing {_number(figures['packing'])} ms"] if "packing" in figures else []
        extras += [figures[key] for key in ("backend", "note", "error") if figures.get(key)]
        lines.append(f"  {name:12}{_times(figures):>20} ms  {', '.join(extras)}")
    lines += [f"  {name:12}{_times(figures):>20} ms  recorded" for name, figures in row["recorded"].items()]
    return "\n".join(lines)


def markdown(run: Record) -> str:
    """The first seed's table, then every seed's summary."""
    machine, rows = run["machine"], run["rows"]
    software = ", ".join(f"{name} {version}" for name, version in machine["software"].items())
    shown = [row for row in rows if row["seed"] == rows[0]["seed"]]
    columns = {
        "Workload" if run["suite"] == "workloads" else "Case": [f"`{row['name']}`" for row in shown],
        "anyattn, ms": [_times(row["results"][OURS]) for row in shown],
        "Best peer, ms": [_pair(_number(peer[1]) if peer else "" for peer in _best(row)) for row in shown],
        "Speed-up": [_ratios(row) for row in shown],
        "Peer": [_pair(dict.fromkeys(peer[0] for peer in _best(row) if peer)) for row in shown],
        "Backend": [row["results"][OURS].get("backend", "") for row in shown],
        "MiB, anyattn / FA2": [_memory(row) for row in shown],
        "Packing, ms": [_number(row["results"][OURS].get("packing")) for row in shown],
    }
    filled = [[title, "---", *cells] for title, cells in columns.items() if any(cells)]
    widths = [max(map(len, column)) for column in filled]
    table = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in zip(*filled)]
    heading = f"{machine['device']}; {software}. Each pair is forward / forward + backward.\n\n`{run['command']}`"
    return "\n\n".join(filter(None, [heading, "\n".join(table), "\n".join(f"- {line}" for line in _summary(run))]))


def _summary(run: Record) -> Iterable[str]:
    headline = {workload.name for workload in HEADLINE}
    for seed in dict.fromkeys(row["seed"] for row in run["rows"]):
        rows = [row for row in run["rows"] if row["seed"] == seed]
        if failed := [f"`{row['name']}`" for row in rows if "error" in row["results"][OURS]]:
            yield f"Seed {seed}: anyattn failed on {', '.join(failed)}."
        yield from (f"`{row['name']}`: {note}." for row in rows if (note := row["results"][OURS].get("note")))
        if run["suite"] == "interfaces":
            continue
        rows = [row for row in rows if run["suite"] != "workloads" or row["name"] in headline]
        for with_recorded in (True, False) if any(row["recorded"] for row in rows) else (False,):
            peers = "the best peer, recorded ones included" if with_recorded else "the best peer timed in this run"
            if means := [mean for step in PASSES if (mean := _mean(rows, step, with_recorded))]:
                yield f"Seed {seed}, over {peers}: {'; '.join(means)}."
        behind = [row for row in rows if any((speedup(row, step) or 1) < 1 / 1.05 for step in PASSES)]
        yield f"Seed {seed}: {len(behind)} of {len(rows)} are more than 5% slower than the best peer in either pass."
    name, peer, expected = recorded.CALIBRATION
    if any(row["recorded"] for row in run["rows"]):
        timed = [row["results"][peer] for row in run["rows"] if row["name"] == name and peer in row["results"]]
        now = f"takes {_times(timed[0])} ms" if timed else "was not timed"
        yield f"Calibration: {peer} on `{name}` {now} in this run, and took {_times(expected)} ms in the recorded one."


def _mean(rows: list[Record], step: str, with_recorded: bool) -> str | None:
    ratios = [ratio for row in rows if (ratio := speedup(row, step, with_recorded))]
    if not ratios:
        return None
    mean = statistics.geometric_mean(ratios)
    return f"{PASSES[step]} **{mean:.2f}x** (geometric mean of {len(ratios)}, worst {min(ratios):.2f}x)"


def _best(row: Record) -> list[tuple[str, float] | None]:
    return [best_peer(row, step) for step in PASSES]


def _memory(row: Record) -> str:
    figures = [row["results"].get(name, {}).get("megabytes") for name in (OURS, "torch-fa2")]
    return _pair(f"{megabytes:.0f}" for megabytes in figures if megabytes is not None) if figures[0] else ""


def _ratios(row: Record) -> str:
    return _pair(f"{ratio:.2f}x" if (ratio := speedup(row, step)) else "" for step in PASSES)


def _times(figures: Record) -> str:
    return "failed" if "error" in figures else _pair(_number(figures.get(step)) for step in PASSES)


def _pair(cells: Iterable[str]) -> str:
    return " / ".join(cells).removesuffix(" / ")


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.{3 if value < 10 else 1}f}"
