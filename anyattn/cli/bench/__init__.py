"""`anyattn bench`: times anyattn beside the installed peers."""

import argparse
import contextlib
import fnmatch
import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import signal
import sys
import time
from pathlib import Path

import torch

import anyattn as aa
from anyattn.cli.bench import interfaces, models, recorded, report, runner, steps, workloads
from anyattn.cli.bench.peers import PEERS, serving
from anyattn.cli.bench.report import Record
from anyattn.cli.bench.rows import OURS, Row, WorkloadRow
from anyattn.core.files import write_whole
from anyattn.core.settings import normalize

CPU_TOKENS = 4096
_SUITES = ("workloads", "models", "sweep", "steps", "interfaces")
_SWEEP_PEERS = ("sdpa", "cudnn", "torch-fa2")


def main(arguments: list[str]) -> int:
    """Returns 1 if anyattn failed or was wrong on any row. A peer's failure is only reported."""
    parser = _parser()
    options = parser.parse_args(_with_bans_joined(arguments))
    try:
        _check_options(options)
        if options.plot:
            from anyattn.cli.bench import chart  # before the run, so that a missing matplotlib costs nothing

            chart.check_format(options.plot)
        runs = [_load(path) for path in options.load] if options.load else [_run(options)]
        for run in runs:
            text = report.markdown(run, with_table=not options.summary)
            print(f"\n{text}")
            if options.markdown:
                _write_section(options.markdown, _section_key(run), text)
        if options.plot:
            chart.draw(runs[0], options.plot)
    except (ValueError, OSError, ImportError, aa.PlatformError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    return int(any(report.failed(row) for run in runs for row in run["rows"]))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="anyattn bench", description="Times anyattn beside the installed peers.")
    add = parser.add_argument
    add("--suite", type=normalize, choices=_SUITES, default="workloads")
    add("--only", nargs="+", metavar="NAME", help="rows to run; wildcards such as 'sft-*' work")
    add("--seed", nargs="+", default=["0"], help="one or more batches to draw (default: 0)")
    add("--peers", nargs="+", metavar="NAME", help=f"none, or some of {', '.join(PEERS)} (default: all installed)")
    add("--backend", help="a filter on anyattn's backends, as in ANYATTN_BACKENDS")
    add("--tokens", type=int, help=f"shrink the workloads to about this size (default on a CPU: {CPU_TOKENS})")
    add("--draws", type=int, default=models.DRAWS, help="how many calls the models suite draws for each seed")
    add("--steps", type=int, help="how many different batches a row of the steps suite trains on")
    add("--jobs", type=int, default=1, help="compile in this many processes, then time one contender at a time")
    add("--timeout", type=float, default=300, help="with --jobs, seconds after which a contender is given up")
    add("--json", type=Path, metavar="FILE", help="write the results there after every row")
    add("--load", type=Path, nargs="+", metavar="FILE", help="report saved results, and time nothing; plots the first")
    add("--markdown", type=Path, metavar="FILE", help="put the table in this page, replacing the same suite's")
    add("--summary", action="store_true", help="print and write only the means, without the table")
    add("--plot", type=Path, metavar="FILE", help="draw a chart (.svg, .png); needs matplotlib")
    return parser


def _with_bans_joined(arguments: list[str]) -> list[str]:
    """argparse would take the value in `--backend -triton` for an option."""
    joined: list[str] = []
    for word in arguments:
        is_ban = joined[-1:] == ["--backend"] and re.match(r"-\w\w", word)
        joined.append(f"{joined.pop()}={word}" if is_ban else word)
    return joined


def _check_options(options: argparse.Namespace) -> None:
    """What would otherwise fail on every row, or only after the run."""
    if options.jobs < 1:
        raise ValueError(f"--jobs must be at least 1, got {options.jobs}")
    if options.backend:
        aa.use_backends(options.backend).undo()
    if options.tokens is not None and options.tokens < 128:
        raise ValueError(f"--tokens must be at least 128, got {options.tokens}")
    if options.draws < 0:
        raise ValueError(f"--draws must be at least 0, got {options.draws}")
    if options.steps is not None and (options.steps < 2 or options.suite != "steps"):
        raise ValueError(f"--steps must be at least 2, and goes with --suite steps; got {options.steps}")
    if options.suite == "steps" and not options.load and not importlib.util.find_spec("transformers"):
        raise ValueError("the steps suite needs transformers: pip install transformers")
    if not options.timeout > 0:
        raise ValueError(f"--timeout must be above 0, got {options.timeout}")
    taken = {os.path.realpath(path) for path in options.load or ()}
    for path in filter(None, (None if options.load else options.json, options.markdown, options.plot)):
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_dir():
            raise ValueError(f"cannot write {path}: it is a folder")
        if os.path.realpath(path) in taken:
            raise ValueError(f"cannot write {path}: another option names the same file")
        taken.add(os.path.realpath(path))


def _items(values: list[str]) -> list[str]:
    """Items may be separated by commas or spaces, in any letter case."""
    return list(dict.fromkeys(" ".join(values).replace(",", " ").lower().split()))


def _rows(options: argparse.Namespace, device: torch.device) -> list[Row]:
    seeds = _items(options.seed)
    if not seeds or not all(seed.isdecimal() and int(seed) < 2**64 for seed in seeds):
        raise ValueError(f"--seed takes whole numbers below 2**64, got {' '.join(options.seed)!r}")
    known = list(steps.PEERS if options.suite == "steps" else PEERS)
    peers = _items(options.peers or list(_SWEEP_PEERS if options.suite == "sweep" else known))
    if unknown := set(peers) - {*known, "none"}:
        raise ValueError(f"--peers names unknown peers {sorted(unknown)}; the known ones are {', '.join(known)}")
    if options.peers and (absent := [name for name in peers if name in PEERS and not PEERS[name].installed()]):
        print(f"Not installed, and so not timed: {', '.join(absent)}", file=sys.stderr)
    tokens = options.tokens or (CPU_TOKENS if device.type == "cpu" else None)
    rows: list[Row] = []
    for seed in dict.fromkeys(map(int, seeds)):
        if options.suite == "interfaces":
            rows += interfaces.rows(seed, device, tokens)
            continue
        if options.suite == "steps":
            rows += steps.rows(seed, tokens, options.steps, peers)
            continue
        listed = {"workloads": workloads.HEADLINE + workloads.STRUCTURED, "sweep": workloads.SWEEP}
        for workload in listed.get(options.suite) or models.REAL + models.draw(seed, options.draws):
            if tokens and options.suite == "sweep" and workload.seqlen > tokens:
                continue
            contenders = OURS, *serving(peers, workload, device)
            rows.append(WorkloadRow(workload.shrunk(tokens) if tokens else workload, seed, contenders))
    names, patterns = list(dict.fromkeys(row.name for row in rows)), _items(options.only or []) or ["*"]
    if unknown := {pattern for pattern in patterns if not fnmatch.filter(names, pattern)}:
        raise ValueError(f"--only matches no row with {sorted(unknown)}; the rows are {', '.join(names)}")
    return [row for row in rows if any(fnmatch.fnmatch(row.name, pattern) for pattern in patterns)]


def _run(options: argparse.Namespace) -> Record:
    device = aa.current_platform().device
    rows = _rows(options, device)
    run: Record = {"suite": options.suite, "command": _command(options), "machine": _machine(device), "rows": []}
    if options.suite == "steps":
        run["machine"]["software"]["transformers"] = importlib.metadata.version("transformers")
    if options.backend:
        run["backend"] = normalize(options.backend)
    if options.suite == "models" and device.type == "cuda":
        run["absent"] = [name for name, peer in PEERS.items() if not peer.installed()]
    comparable = run["machine"]["device"] == recorded.DEVICE and not options.tokens
    start = time.monotonic()
    _save(run, options.json)
    for row, results in runner.run(rows, options.backend, options.jobs, options.timeout):
        known = recorded.TIMES.get(row.name, {}) if comparable and row.seed == 0 else {}
        absent = {peer: figures for peer, figures in known.items() if "forward" not in results.get(peer, {})}
        run["rows"].append({"name": row.name, "seed": row.seed, "results": results, "recorded": absent})
        _save(run, options.json)
        print(f"[{time.monotonic() - start:4.0f} s] {report.progress(run['rows'][-1])}", file=sys.stderr, flush=True)
    return run


def _load(path: Path) -> Record:
    try:
        run = json.loads(path.read_bytes())
        for row in run["rows"]:
            report.check_figures(row)
        _section_key(run), report.markdown(run)  # between them, they read every field
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"it lacks the field {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a file that --json wrote: {cause}") from error
    return run


def _section_key(run: Record) -> str:
    key = " ".join(filter(None, [run["suite"], run["machine"]["platform"], run.get("backend")]))
    return re.sub(r"[^\w ,.+-]", "_", key)  # it stands in a comment, which it must not end


def _save(run: Record, path: Path | None) -> None:
    if path:
        write_whole(path, json.dumps(run, indent=1) + "\n")


def _command(options: argparse.Namespace) -> str:
    """The options that decide what is measured."""
    words, defaults = ["anyattn", "bench"], _parser().parse_args([])
    for name in ("suite", "only", "seed", "peers", "backend", "tokens", "draws", "steps", "jobs"):
        if (value := getattr(options, name)) != getattr(defaults, name):
            words += [f"--{name}", *(value if isinstance(value, list) else [str(value)])]
    return shlex.join(words)


def _machine(device: torch.device) -> Record:
    platform, software = aa.current_platform(), {"torch": str(torch.__version__)}
    name = platform.properties().name
    if device.type == "cpu":
        name += f" ({torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()})"
    else:
        for distribution in ("triton", *(peer.distribution for peer in PEERS.values())):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                software.setdefault(distribution, importlib.metadata.version(distribution))
    return {"platform": platform.name, "device": name, "software": software}


def _write_section(page: Path, key: str, text: str) -> None:
    """Replaces what lies between this key's markers, or appends it with new ones. The rest keeps its bytes."""
    try:
        old = page.read_bytes().decode() if page.is_file() else ""
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot write into {page}: it is not UTF-8 ({error})") from error
    newline = "\r\n" if "\r\n" in old else "\n"
    opening, closing = f"<!-- bench: {key} -->", "<!-- bench: end -->"
    section = f"{opening}\n{text}\n{closing}".replace("\n", newline)
    # A marker inside a line is text.
    markers = re.finditer(r"^[\ufeff \t]*(<!-- bench: [^>]* -->)[ \t\r]*$", old, re.MULTILINE)
    if first := next((marker for marker in markers if marker[1] == opening), None):
        if (last := next(markers, None)) is None or last[1] != closing:
            raise ValueError(f"cannot write into {page}: its line {opening} lacks a line {closing}")
        write_whole(page, old[: first.start(1)] + section + old[last.end(1) :])
    else:
        write_whole(page, (old and old + newline) + section + newline)
