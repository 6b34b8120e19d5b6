"""Tables of results, in Markdown that also reads well in a terminal.

A run is `{"suite", "command", "machine", "rows"}`, "backend" if it had a filter, and perhaps "absent" peers. A row is
`{"name", "seed", "results", "recorded"}`, whose last two map a contender to its figures: milliseconds under "forward"
and "both" (in the steps suite, under "step" and "cold"), or a message under "error".
"""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable
from typing import Any

from anyattn.cli.bench import models, recorded, steps
from anyattn.cli.bench.rows import OURS
from anyattn.cli.bench.workloads import HEADLINE

Record = dict[str, Any]
PASSES = {"forward": "forward", "both": "forward + backward"}
# Each match ends in a character that Markdown would act on there. Others stay bare, for the terminal's sake.
_MARKUP = re.compile(r"[\\`*<>|&~$]|(?<![^\W_])_|(?<=\])[(\[:]|^[#+-]|^\d+[.)](?= )")
_FIRST_COLUMN = {"workloads": "Workload", "steps": "Model"}
_STEP_TITLES = {
    steps.PADDED: "Padded `sdpa`",
    OURS: "`unpad_model`",
    steps.NO_LOGITS: "`logits=False`",
    steps.FLATTENED: "Flattened by hand",
}


def check_figures(row: Record) -> None:
    for contender, figures in (*row["results"].items(), *row["recorded"].items()):
        for name in (*PASSES, "step", "megabytes", "packing"):
            if not isinstance(value := figures.get(name, 0), (int, float)) or not 0 <= value < math.inf:
                raise ValueError(f"{name!r} of {contender!r} on {row['name']!r} is {value!r}, which is no measurement")


def failed(row: Record) -> bool:
    return any("error" in figures for name, figures in row["results"].items() if name.startswith(OURS))


def best_peer(row: Record, step: str, with_recorded: bool = True) -> tuple[str, float] | None:
    peers = {name: figures for name, figures in row["results"].items() if not name.startswith(OURS)}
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
        extras += [f"{figures['cold']:.1f} ms on new shapes"] if "cold" in figures else []
        extras += [f"{figures['compiled']} compiled after the first step"] if "compiled" in figures else []
        extras += [figures[key] for key in ("backend", "note", "error") if figures.get(key)]
        lines.append(f"  {name:18}{_times(figures):>20} ms  {', '.join(extras)}")
    lines += [f"  {name:18}{_times(figures):>20} ms  recorded" for name, figures in row["recorded"].items()]
    return "\n".join(lines)


def markdown(run: Record, with_table: bool = True) -> str:
    """The first seed's table, then every seed's summary."""
    machine, rows = run["machine"], run["rows"]
    software = ", ".join(f"{name} {version}" for name, version in machine["software"].items())
    shown = [row for row in rows if row["seed"] == rows[0]["seed"]]
    whole_steps = run["suite"] == "steps"
    columns = {_FIRST_COLUMN.get(run["suite"], "Case"): [_code(row["name"]).replace("|", "\\|") for row in shown]}
    columns |= _step_columns(shown) if whole_steps else _call_columns(shown)
    filled = [[title, "---", *cells] for title, cells in columns.items() if any(cells)]
    widths = [max(map(len, column)) for column in filled]
    table = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in zip(*filled)]
    legend = "Wall ms a step, and peak memory" if whole_steps else "Each pair is forward / forward + backward"
    heading, summary = _text(f"{machine['device']}; {software}."), "\n".join(f"- {line}" for line in _summary(run))
    parts = [f"{heading} {legend}." if with_table else heading, _code(run["command"]), "\n".join(table) * with_table]
    return "\n\n".join(filter(None, [*parts, summary]))


def _call_columns(shown: list[Record]) -> dict[str, list[str]]:
    return {
        "anyattn, ms": [_times(row["results"][OURS]) for row in shown],
        "Best peer, ms": [_pair(_number(peer[1]) if peer else "" for peer in _best(row)) for row in shown],
        "Speed-up": [_ratios(row) for row in shown],
        "Peer": [_text(_pair(dict.fromkeys(peer[0] for peer in _best(row) if peer))) for row in shown],
        "Backend": [_text(row["results"][OURS].get("backend", "")) for row in shown],
        "MiB, anyattn / FA2": [_memory(row) for row in shown],
        "Packing, ms": [_number(row["results"][OURS].get("packing")) for row in shown],
    }


def _step_columns(shown: list[Record]) -> dict[str, list[str]]:
    def cell(row: Record, name: str) -> str:
        figures, ratio = row["results"].get(name, {}), over_padded(row, name)
        memory = f", {figures['megabytes'] / 1024:.1f} GiB" if "megabytes" in figures else ""
        return _times(figures) + (f" ({ratio:.2f}x)" if ratio and name != steps.PADDED else "") + memory

    def compiled(row: Record) -> str:
        counts = [figures["compiled"] for figures in row["results"].values() if "compiled" in figures]
        return str(sum(counts)) if counts else ""

    columns = {title: [cell(row, name) for row in shown] for name, title in _STEP_TITLES.items()}
    return columns | {"Compiled after step 1": list(map(compiled, shown))}


def over_padded(row: Record, name: str, figure: str = "step") -> float | None:
    """In the steps suite, padded `sdpa`'s figure over this contender's."""
    padded, own = (row["results"].get(one, {}).get(figure) for one in (steps.PADDED, name))
    return padded / own if padded and own else None


def _step_summary(seed: int, rows: list[Record]) -> Iterable[str]:
    """The small batch is bound by the host. It shows that nothing is lost there, and stays out of the means."""
    rows = [row for row in rows if not row["name"].endswith("-small")]
    for name in (OURS, steps.NO_LOGITS, steps.FLATTENED):
        speeds, savings = ([x for row in rows if (x := over_padded(row, name, key))] for key in ("step", "megabytes"))
        if speeds:
            memory = f", in {1 / statistics.geometric_mean(savings):.0%} of its memory" if savings else ""
            yield f"Seed {seed}, {_STEP_TITLES[name]} over padded `sdpa`: {_geometric_mean(speeds)}{memory}."


def _summary(run: Record) -> Iterable[str]:
    headline = {workload.name for workload in HEADLINE}
    for seed in dict.fromkeys(int(row["seed"]) for row in run["rows"]):
        rows = [row for row in run["rows"] if row["seed"] == seed]
        if names := [_code(row["name"]) for row in rows if failed(row)]:
            yield f"Seed {seed}: anyattn failed on {', '.join(names)}."
        for row in rows:
            if note := row["results"][OURS].get("note"):
                yield f"{_code(row['name'])}: {_text(note)}."
        if run["suite"] == "steps":
            yield from _step_summary(seed, rows)
        elif run["suite"] == "interfaces":
            yield from _call_summary(f"Seed {seed}", [row for row in rows if speedup(row, "forward")])
        elif run["suite"] == "models":
            drawn = [row for row in rows if row["name"].startswith(models.DRAWN)]
            yield from _call_summary(f"Seed {seed}, real models", [row for row in rows if row not in drawn])
            yield from _call_summary(f"Seed {seed}, drawn calls", drawn)
        else:
            counted = [row for row in rows if run["suite"] != "workloads" or row["name"] in headline]
            yield from _call_summary(f"Seed {seed}", counted)
    if run["suite"] == "models":
        yield from _untimed_peers(run)
    name, peer, expected = recorded.CALIBRATION
    if any(row["recorded"] for row in run["rows"]):
        timed = [row["results"][peer] for row in run["rows"] if row["name"] == name and peer in row["results"]]
        now = f"takes {_times(timed[0])} ms" if timed else "was not timed"
        yield f"Calibration: {peer} on `{name}` {now} in this run, and took {_times(expected)} ms in the recorded one."


def _call_summary(title: str, rows: list[Record]) -> Iterable[str]:
    for with_recorded in (True, False) if any(row["recorded"] for row in rows) else (False,):
        peers = "the best peer, recorded ones included" if with_recorded else "the best peer timed in this run"
        if means := [mean for step in PASSES if (mean := _mean(rows, step, with_recorded))]:
            yield f"{title}, over {peers}: {'; '.join(means)}."
    if rows:
        behind = [row for row in rows if any((speedup(row, step) or 1) < 1 / 1.05 for step in PASSES)]
        yield f"{title}: {len(behind)} of {len(rows)} are more than 5% slower than the best peer in either pass."


def _untimed_peers(run: Record) -> Iterable[str]:
    """A ratio says little without the peers that are missing from it."""
    results = [(name, figures) for row in run["rows"] for name, figures in row["results"].items() if name != OURS]
    tried, errors = Counter(name for name, _ in results), Counter(name for name, one in results if "error" in one)
    if errors:
        counts = (f"{name} on {count} of {tried[name]}" for name, count in errors.items())
        yield _text(f"Peers that failed: {', '.join(counts)}.")
    if run.get("absent"):
        yield _text(f"Peers that were not installed: {', '.join(run['absent'])}.")


def _mean(rows: list[Record], step: str, with_recorded: bool) -> str | None:
    ratios = [ratio for row in rows if (ratio := speedup(row, step, with_recorded))]
    return f"{PASSES[step]} {_geometric_mean(ratios)}" if ratios else None


def _geometric_mean(ratios: list[float]) -> str:
    return f"**{statistics.geometric_mean(ratios):.2f}x** (geometric mean of {len(ratios)}, worst {min(ratios):.2f}x)"


def _best(row: Record) -> list[tuple[str, float] | None]:
    return [best_peer(row, step) for step in PASSES]


def _memory(row: Record) -> str:
    figures = [row["results"].get(name, {}).get("megabytes") for name in (OURS, "torch-fa2")]
    return _pair(f"{megabytes:.0f}" for megabytes in figures if megabytes is not None) if figures[0] else ""


def _ratios(row: Record) -> str:
    return _pair(f"{ratio:.2f}x" if (ratio := speedup(row, step)) else "" for step in PASSES)


def _times(figures: Record) -> str:
    if "error" in figures:
        return "failed"
    return _number(figures.get("step")) or _pair(_number(figures.get(step)) for step in PASSES)


def one_line(text: str) -> str:
    """Without line breaks or a terminal's control codes."""
    if not isinstance(text, str):
        raise TypeError(f"{text!r} stands in place of a text")
    return "".join(one if one.isprintable() else " " for one in text).strip()


def _text(text: str) -> str:
    return _MARKUP.sub(lambda found: f"{found[0][:-1]}\\{found[0][-1]}", one_line(text))


def _code(text: str) -> str:
    text = one_line(text)
    fence, space = "`" * (1 + max(map(len, re.findall("`+", text)), default=0)), " " * ("`" in text)
    return f"{fence}{space}{text}{space}{fence}"


def _pair(cells: Iterable[str]) -> str:
    return " / ".join(cells).removesuffix(" / ")


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.{3 if value < 10 else 1}f}"
