"""`anyattn tune`. Clocks are replaced, so that what wins does not depend on this machine."""

import json
import math
import time

import pytest
import torch

import anyattn as aa
from anyattn.backends import registry
from anyattn.backends.cpu.thresholds import Thresholds
from anyattn.backends.cpu.thresholds import thresholds as in_force
from anyattn.cli import doctor, main, tune
from anyattn.cli.bench.workloads import Workload
from anyattn.cli.tune import routes, thresholds, tiles
from anyattn.cli.tune.trial import Trial
from anyattn.core import profile
from anyattn.core.describe import describe
from anyattn.dispatch import routing
from tests.harness import DEVICE, HALF, check, device_for, inputs

CPU = torch.device("cpu")
ONE_ROUTE = ["tune", "--device", " CPU", "--only", "Routes: head 64, short, causal"]


@pytest.fixture(autouse=True)
def _an_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYATTN_PROFILE", str(tmp_path))
    monkeypatch.setattr(profile, "_active", {})


def restart():
    profile._active.clear()
    aa.use_backends("").undo()


def route(length=200, **options):
    q, k, v = (x.requires_grad_() for x in inputs(CPU, (1, length), size=48, dtype=torch.float32))
    return aa.explain(q, k, v, causal=True, **options)


def clock(monkeypatch, **milliseconds):
    monkeypatch.setattr(routes, "wall_ms", lambda *_: milliseconds[min(routing.active_filter("attention").allowed)])


@pytest.mark.parametrize("reference, winner", [(1.0, "reference"), (1.98, "cpu"), (4.0, "cpu")])
def test_later_calls_of_the_class_take_the_fastest_backend(monkeypatch, capsys, reference, winner):
    clock(monkeypatch, cpu=2.0, reference=reference)
    assert main(ONE_ROUTE) == 0
    assert f"Gain: {2 if winner == 'reference' else 1:.2f}x" in capsys.readouterr().out
    restart()
    assert route().backend == winner
    assert route(length=2000).backend == route(softcap=9.0).backend == route(backend="cpu").backend == "cpu"
    with aa.use_backends("-reference"):
        assert route().backend == "cpu"


@pytest.mark.parametrize("spoiled", ["forward", "backward"])
def test_a_wrong_backend_is_disqualified_however_fast(monkeypatch, capsys, spoiled):
    clock(monkeypatch, cpu=0.1, reference=9.0)
    cpu = registry.backends()["cpu"]

    def wrong(*arguments):
        first, *rest = results = real(*arguments)
        return type(results)(1.01 * first, *rest)

    monkeypatch.setattr(type(cpu), "specialized", lambda self, call: self)
    for name in ("forward", "backward"):
        monkeypatch.setattr(cpu, name, getattr(registry.backends()["reference"], name))
    real = getattr(cpu, spoiled)
    monkeypatch.setattr(cpu, spoiled, wrong)
    assert main(ONE_ROUTE) == 0 and "cpu is disqualified" in capsys.readouterr().out
    restart()
    assert route().backend == "reference" and "wrong" in route().refusals["cpu"]


def test_a_measured_threshold_replaces_the_default(monkeypatch, capsys):
    best = Thresholds().folding_work * 2
    monkeypatch.setattr(thresholds, "wall_ms", lambda *_: 1 + abs(math.log(in_force().folding_work / best)))
    assert main(["tune", "--device", "cpu", "--only", "folding"]) == 0
    restart()
    assert in_force() == Thresholds(folding_work=best)
    capsys.readouterr()
    doctor.main(["--json", "--no-tests"])
    assert json.loads(capsys.readouterr().out)["profiles"][-1]["entries"]["thresholds"] == {"folding_work": best}


def test_an_interrupted_run_keeps_its_finished_steps_and_an_earlier_runs(monkeypatch):
    profile.save(CPU, profile.Profile(thresholds={"long_causal": 77}))
    readings = iter([1.0] * 4)

    def interrupted(*_):
        if (reading := next(readings, None)) is None:
            raise KeyboardInterrupt
        return reading

    monkeypatch.setattr(routes, "wall_ms", interrupted)
    assert main(["tune", "--device", "cpu", "--only", "head 64, short"]) == 130
    saved = profile.find(CPU).profile
    assert saved.thresholds == {"long_causal": 77} and len(saved.routes) == 2


def test_a_run_keeps_what_another_saves_meanwhile(monkeypatch):
    def another_run(*_):
        profile.save(CPU, profile.Profile(thresholds={"long_causal": 77}))
        return 1.0

    monkeypatch.setattr(routes, "wall_ms", another_run)
    assert main(["tune", "--device", "cpu", "--only", "head", "64,", "short,", "causal"]) == 0
    saved = profile.find(CPU).profile
    assert saved.thresholds == {"long_causal": 77} and len(saved.routes) == 2


def test_a_step_that_is_out_of_time_keeps_what_was_measured(monkeypatch):
    monkeypatch.setattr(thresholds, "wall_ms", lambda *_: 1.0)
    (step,) = (one for one in thresholds.steps(CPU) if "folding" in one.name)
    assert step.run(profile.Profile(thresholds={"folding_work": 7}), 0).profile.thresholds == {"folding_work": 7}

    clock(monkeypatch, cpu=2.0, reference=1.0)
    step = next(one for one in routes.steps(CPU) if "short" in one.name)
    first = step.run(profile.Profile(), math.inf).profile
    assert [*step.run(first, 0).profile.routes.values()] == [["reference", "cpu"]] * 2


def test_only_a_right_result_clears_a_wrong_backend(monkeypatch):
    clock(monkeypatch, cpu=1.0, reference=2.0)
    assert main(ONE_ROUTE) == 0
    profile.save(CPU, profile.Profile(wrong={name: ["cpu"] for name in profile.find(CPU).profile.routes}))
    for allowed, wrong in (("-cpu", ["cpu"]), ("", [])):
        monkeypatch.setenv("ANYATTN_BACKENDS", allowed)
        assert main(ONE_ROUTE) == 0 and [*profile.find(CPU).profile.wrong.values()] == [wrong] * 2


def test_a_file_that_is_no_profile_is_never_overwritten(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("ANYATTN_PROFILE", str(named := tmp_path / "config.json"))
    for text in ("first", "second"):
        named.write_text(text)
        assert main([*ONE_ROUTE, "--minutes", "1e-12"]) == 0 and "is no profile" in capsys.readouterr().out
    assert [(tmp_path / f"config.json{end}").read_text() for end in (".old", ".1.old")] == ["first", "second"]


@pytest.mark.parametrize("name, cause", [("gpu.json", "another kind of device"), ("train.py", "is no profile")])
def test_a_file_that_serves_something_else_stays_in_place(monkeypatch, tmp_path, capsys, name, cause):
    monkeypatch.setenv("ANYATTN_PROFILE", str(tmp_path / "gpu.json"))
    profile.save(torch.device("meta"), profile.Profile())
    (tmp_path / "train.py").write_text("import torch")
    before = {path: path.read_text() for path in tmp_path.iterdir()}
    monkeypatch.setenv("ANYATTN_PROFILE", str(tmp_path / name))
    with pytest.raises(SystemExit, match="2"):
        main(ONE_ROUTE)
    assert cause in capsys.readouterr().err and before == {path: path.read_text() for path in tmp_path.iterdir()}


def test_the_doctor_says_why_a_profile_in_the_folder_does_not_serve(monkeypatch, capsys):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(torch, "get_num_threads", lambda: 999)
        profile.save(CPU, profile.Profile())
    doctor.main(["--no-tests"])
    assert "on 999 threads, and this is" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments, variables, cause",
    [
        ("--minutes 0", {}, "number above 0"),
        ("--minutes nan", {}, "number above 0"),
        ("--jobs 1.5", {}, "whole number"),
        ("--only nothing", {}, "routes: head 64, long"),
        ("--device tpu", {}, "platform was chosen"),
        ("--device 99 --only folding", {}, "99"),
        ("--only routes", {"ANYATTN_BACKENDS": "nope"}, "unknown backends"),
        ("--only routes", {"ANYATTN_DISABLE_TRITON": "maybe"}, "must be one of"),
        ("", {"ANYATTN_PROFILE": f"{__file__}/folder"}, "ANYATTN_PROFILE can name another"),
    ],
)
def test_bad_arguments_are_refused_before_a_file_is_touched(monkeypatch, tmp_path, capsys, arguments, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="2"):
        tune.main(arguments.split())
    assert cause in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_every_workload_stands_for_a_class_of_its_own():
    trials = [Trial(workload, CPU) for workload in routes._workloads(CPU)]
    classes = [profile.call_class(describe(*one.leaves, **routes._options(one)).traits()) for one in trials]
    assert None not in classes and len(set(classes)) == len(classes)


def test_the_tile_search_keeps_the_fastest_tile_that_is_right(monkeypatch):
    """The kernels really run. The clock favours the forward's shortest step, which is spoiled."""
    device = device_for("triton")
    from anyattn.kernels.portable import candidates, tables

    def step():
        saved = profile.active(device).tiles.get("128 bytes, dense")
        return saved["forward"]["n"] if saved else 64

    class AllCompile:
        def survivors(self, row, tilings, deadline):
            return tilings

    fault = tiles.Trial.fault
    monkeypatch.setattr(tiles.Trial, "fault", lambda trial: "it is spoiled" if step() == 16 else fault(trial))
    monkeypatch.setattr(tiles, "device_ms", lambda *_: step())
    monkeypatch.setattr(tiles, "half_precision", lambda: HALF)
    monkeypatch.setattr(candidates, "second_round", lambda *_: ())
    monkeypatch.setattr(tables, "CLASSES", {})
    monkeypatch.setitem(tables.TABLES[tables.family(tables.target(device))], 128, tables.TABLES["blackwell"][128])
    row = tiles.Row(128, "dense", Workload("", "dense", 1, 1, 64, True, batch=1, seqlen=70), ("forward",))
    outcome = tiles.search(row, device, AllCompile(), profile.Profile(), time.monotonic() + 60)
    assert (outcome.before, outcome.after) == (64, 32) and "x16 is disqualified" in outcome.rejected[0]

    profile.save(device, outcome.profile)
    restart()
    assert tables.tiling(tables.target(device), 128, "dense", profile.active(device)).forward.n == 32
    check("triton", *inputs(device, (1, 70), heads=1, kv_heads=1), causal=True)


@pytest.mark.gpu
def test_tiles_and_routes_on_the_gpu(capsys):
    for step in ("tiles: head 64, few_keys", "routes: head 64, packed, causal"):
        assert main(["tune", "--only", step, "--jobs", "3"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(" -> ") == 2 and "disqualified" not in printed
    assert len(profile.find(torch.empty(0, device=DEVICE).device).profile.routes) == 2
