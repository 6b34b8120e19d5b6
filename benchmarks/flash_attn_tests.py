"""Runs a seeded sample of flash-attention's own tests against the shim.

usage: anyattn run benchmarks/flash_attn_tests.py CHECKOUT [--seed N] [--workers N] [--seconds N]

CHECKOUT is Dao-AILab/flash-attention at v2.8.3. Its attention tests have half a million cases, so each worker fixes the
parameters that choose a kernel, then draws the rest until its time is up. Two more take rotary and cross-entropy.
"""

import argparse
import collections
import contextlib
import io
import itertools
import multiprocessing
import queue
import random
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

Case = dict[str, Any]
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
HELPERS = ("test_rotary.py", "losses/test_cross_entropy.py")
HEAD_SIZES = (64, 128, 59, 32, 96, 256, 80, 160, 111, 192, 224, 40)
MOST_SCORES = 2**21 if DEVICE == "cuda" else 2**17  # per head: the tests' formulas keep many copies of them


def load(path: Path) -> list[Any]:
    """Without a GPU, the tests' device is renamed."""
    source = path.read_text()
    if DEVICE == "cpu":
        source = source.replace('torch.cuda.get_device_capability("cuda")', "(9, 0)").replace('"cuda"', '"cpu"')
    names: dict[str, Any] = {"__name__": "__main__"}
    exec(compile(source, str(path), "exec"), names)
    # test_compilation_count counts flash_attn's own kernel's compilations.
    return [test for name, test in names.items() if name.startswith("test_") and name != "test_compilation_count"]


def draw_case(test: Any, fixed: Case, draw: random.Random) -> Case:
    case = {}
    for mark in test.pytestmark:
        names, values = mark.args
        value = fixed[names] if names in fixed and fixed[names] in values else draw.choice(values)
        case.update(zip(names.split(","), value) if "," in names else {names: value})
    return case


def fits(case: Case) -> bool:
    if "vocab_size" in case:  # the others hold 16,384 rows of float32 logits several times over
        return case["dtype"] == torch.float32 or case["lse_square_scale"] != 0 or case["logit_scale"] != 1
    length = case.get("seqlen", 1)
    return case.get("seqlen_q", length) * case.get("seqlen_k", length) <= MOST_SCORES


def cases(checkout: Path, worker: int, seed: int) -> Iterator[tuple[Any, Case]]:
    draw, index = random.Random(f"{seed} {worker}"), worker - len(HELPERS)
    tests = load(checkout / "tests" / (HELPERS[worker] if index < 0 else "test_flash_attn.py"))
    fixed = {
        "d": HEAD_SIZES[index % len(HEAD_SIZES)],
        "dtype": draw.choice([torch.float16, torch.bfloat16]),
        "mha_type": draw.choice(["mha", "mqa", "gqa"]),
        "dropout_p": 0.17 if index % 4 == 1 else 0.0,
        "softcap": 50.0 if index % 4 == 3 else 0.0,
        **{name: draw.random() < 0.5 for name in ("causal", "local", "alibi", "deterministic")},
    }
    seen: set[Any] = set()
    for test in itertools.islice(itertools.cycle(tests), max(index, 0), 100 * len(tests)):
        helpers = {"compiled": False} if len(seen) < 100 else {}  # each compiled case takes many seconds
        drawn = (draw_case(test, fixed if index >= 0 else helpers, draw) for _ in range(100))
        for case in itertools.islice(filter(fits, drawn), 1 if "race" in test.__name__ else 12):
            if (key := (test, repr(case))) not in seen:
                seen.add(key)
                yield test, case


def work(checkout: Path, worker: int, seed: int, results: Any) -> None:
    torch.set_num_threads(1)
    for test, case in cases(checkout, worker, seed):
        outcome, detail, printed = "passed", "", io.StringIO()
        try:
            with contextlib.redirect_stdout(printed):
                test(**case)
        except pytest.skip.Exception:
            outcome = "skipped"
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            errors = [line for line in printed.getvalue().splitlines() if "max diff" in line or "fraction" in line]
            outcome = "failed" if isinstance(error, AssertionError) else type(error).__name__
            detail = f"{case}\n    line {frame.lineno}: {frame.line} {str(error)[:300]}\n    {'; '.join(errors)}"
        torch.cuda.empty_cache()
        results.put((test.__name__, outcome, detail))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    for name, default in (("seed", 0), ("workers", 12), ("seconds", 50)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    deadline, results = time.monotonic() + options.seconds, multiprocessing.Queue()  # type: ignore[var-annotated]
    first = 0 if DEVICE == "cuda" else len(HELPERS)  # their tensors take gigabytes
    for worker in range(first, len(HELPERS) + options.workers):
        arguments = options.checkout, worker, options.seed, results
        multiprocessing.Process(target=work, args=arguments, daemon=True).start()
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    with contextlib.suppress(queue.Empty):
        while (left := deadline - time.monotonic()) > 0:
            name, outcome, detail = results.get(timeout=left)
            counts[name][outcome] += 1
            if detail:
                print(outcome, name, detail, flush=True)
    total = sum(counts.values(), collections.Counter())
    for name, count in (*sorted(counts.items()), ("total", total)):
        print(f"{name:40}", dict(count), flush=True)
    return int(not total["passed"] or bool(total.keys() - {"passed", "skipped"}))


if __name__ == "__main__":
    raise SystemExit(main())
