"""`anyattn bench`: its check catches wrong results, its arithmetic is right, and every row runs."""

import dataclasses
import html
import json
import os
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from anyattn.cli import main
from anyattn.cli.bench import models, ours, peers, recorded, report, runner, timing, workloads
from anyattn.cli.bench.check import WrongResultError, check
from anyattn.cli.bench.problem import Problem

CPU = torch.device("cpu")
BY_NAME = {workload.name: workload for workload in workloads.HEADLINE + workloads.STRUCTURED + models.REAL}
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, the benchmark itself is the test")


def small(name, **changes):
    return Problem(dataclasses.replace(BY_NAME[name].shrunk(256), **changes), 0, CPU)


def bench(tmp_path, *arguments):
    status = main(["bench", *map(str, arguments), "--json", str(tmp_path / "run.json")])
    return status, json.loads((tmp_path / "run.json").read_text())


def test_the_draws_that_the_recorded_times_belong_to():
    drawn = {name: BY_NAME[name].lengths(0) for name in ("sft-packed", "encoder-short", "llm-masked", "grpo-prefix")}
    assert {name: (len(lengths), max(lengths), sum(lengths)) for name, lengths in drawn.items()} == {
        "sft-packed": (43, 3133, 32768),
        "encoder-short": (1516, 475, 65536),
        "llm-masked": (16, 2048, 17613),
        "grpo-prefix": (16, 3067, 11327),
    }
    assert BY_NAME["sft-packed"].lengths(1) != drawn["sft-packed"]
    assert recorded.TIMES.keys() == {workload.name for workload in workloads.HEADLINE}


@on_cpu
@pytest.mark.parametrize("suite", ["workloads", "models", "sweep", "interfaces"])
def test_every_row_is_right_and_timed(suite, tmp_path, monkeypatch):
    monkeypatch.setattr("anyattn.cli.bench.timing.REPEATS", 1)
    status, run = bench(tmp_path, "--suite", suite, "--tokens", 256)
    results = {(row["name"], name): figures for row in run["rows"] for name, figures in row["results"].items()}
    assert {key: figures for key, figures in results.items() if not figures.get("forward", 0) > 0} == {}
    assert status == 0 and len(run["rows"]) >= 7
    alone = [row["name"] for row in run["rows"] if len(row["results"]) == 1]
    assert all(name == "first-call" or (name.startswith("drawn") and "-dense-" in name) for name in alone)


def test_draws_follow_their_seed_and_span_the_space():
    assert models.draw(5) == models.draw(5, 60)[:40] != models.draw(6)
    drawn = [workload for seed in range(5) for workload in models.draw(seed)]
    assert {workload.layout for workload in drawn} == {"packed", "dense", "masked", "padded"}
    assert {workload.dtype for workload in drawn} == {"bfloat16", "float16", "float32"}
    assert {workload.head_dim for workload in drawn} >= {32, 64, 72, 80, 96, 128, 192, 256}
    for option in ("window", "softcap", "sinks", "bias", "alibi", "dropout", "additive", "value_dim", "kv_seqlen"):
        assert any(getattr(workload, option) for workload in drawn), option
    built_in = [name for name, peer in peers.PEERS.items() if peer.distribution == "torch"]
    assert all(peers.serving(built_in, workload, torch.device("cuda")) for workload in drawn + models.REAL)


@pytest.mark.parametrize(
    "name, changes",
    [
        ("llm-dense", {"causal": False}),
        ("window-sinks", {"window": 127}),
        ("softcap-256", {"softcap": 0.0}),
        ("encoder-dropout", {"dropout": 0.0}),
        ("encoder-dropout", {"dropout": 0.3}),
        ("alibi-packed", {"alibi": False}),
        ("modernbert-local", {"window": 64}),
        ("triangle", {"layout": "dense"}),
        ("gpt2-dropout", {"dropout": 0.0}),
        ("neighborhood-2d", {"neighbors": (13, 12)}),
    ],
)
def test_the_check_catches_a_changed_option(name, changes):
    with pytest.raises(WrongResultError):
        check(small(name), ours.contender(small(name, **changes)))


@pytest.mark.parametrize("factor", [1.01, torch.nan])
@pytest.mark.parametrize("index, name", list(enumerate(["dq", "dk", "dv", "learned"])))
def test_the_check_catches_one_wrong_gradient(index, name, factor):
    problem = small("t5-bias")
    right = ours.contender(problem)

    def attend(*inputs):
        inputs[index].register_hook(lambda grad: grad * factor)
        return right.attend(*inputs)

    with pytest.raises(WrongResultError, match=name):
        check(problem, right._replace(attend=attend))


@pytest.mark.parametrize("name", ["window-sinks", "llm-masked", "encoder-masked", "grpo-prefix", "neighborhood-3d"])
def test_flex_gets_the_block_mask_that_torch_would_build(name):
    from torch.nn.attention.flex_attention import create_block_mask

    problem = Problem(BY_NAME[name].shrunk(1100), 0, CPU)
    built = peers.flex_block_mask(problem)
    expected = create_block_mask(built.mask_mod, built.shape[0], None, problem.q_length, problem.k_length, "cpu")
    for table in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(built, table), getattr(expected, table)), table


@pytest.mark.parametrize(
    "name", ["unet-cross", "encoder-dropout", "softcap-256", "grpo-prefix", "alibi-packed", "modernbert-local"]
)
def test_flash_attn_is_called_by_its_conventions(name):
    """The shim stands in for the package, which needs a GPU."""
    problem = small(name)
    check(problem, peers.flash_package("anyattn.shims.flash_attn", problem))


@dataclasses.dataclass(frozen=True)
class Troubled:
    name: str
    seed: int = 0
    contenders: tuple = ("anyattn",)
    counts_host: bool = False

    def check(self, contender, device):
        if self.name == "crash":
            os._exit(1)
        if self.name == "hang":
            time.sleep(600)
        if self.name == "wrong":
            raise WrongResultError("off by one")
        return {}

    def time(self, contender, device):
        return {"forward": 1.0}


@on_cpu
def test_a_failure_costs_only_its_own_row():
    rows = [Troubled(name) for name in ("crash", "hang", "wrong", "fine")]
    results = {row.name: figures["anyattn"] for row, figures in runner.run(rows, None, jobs=2, timeout=10)}
    assert "BrokenProcessPool" in results["crash"]["error"]
    assert results["hang"] == {"error": "no result within 10 s"}
    assert results["wrong"] == {"error": "WrongResultError: off by one"}
    assert results["fine"] == {"forward": 1.0}


@on_cpu
def test_contenders_take_turns_where_host_time_counts(monkeypatch):
    turns = []

    def drifting(self, contender, device):
        turns.append(contender)
        return {"forward": 50.0 if len(turns) < 4 else 2.0}

    monkeypatch.setattr(Troubled, "time", drifting)
    ((_, results),) = runner.run([Troubled("fine", contenders=("anyattn", "peer"), counts_host=True)], None, 1, 10)
    assert turns[:4] == ["anyattn", "peer"] * 2
    assert results == {"anyattn": {"forward": 2.0}, "peer": {"forward": 2.0}}


@on_cpu
def test_a_wrong_result_has_no_time_and_fails_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr("anyattn.sdpa", lambda q, k, v, *arguments, **options: q + k + v)
    status, run = bench(tmp_path, "--only", "vit-dense", "--tokens", 200)
    assert status == 1
    assert list(run["rows"][0]["results"]["anyattn"]) == ["error"]


def _run():
    def row(name, ours, peer, earlier):
        results = {"anyattn": {"forward": ours / 4, "both": ours}, "cudnn": {"forward": peer / 4, "both": peer}}
        return {"name": name, "seed": 0, "results": results | {"flex": {"error": "wrong"}}, "recorded": earlier}

    rows = [row("dit-dense", 1, 4, {"fa4": {"both": 2.0}}), row("vit-dense", 1, 8, {}), row("block-sparse", 2, 1, {})]
    machine = {"platform": "cuda", "device": "A card", "software": {"torch": "2"}}
    return {"suite": "workloads", "command": "anyattn bench", "machine": machine, "rows": rows}


def test_means_cover_the_headline_rows_and_keep_recorded_times_apart():
    text = report.markdown(_run())
    included, alone = (line for line in text.splitlines() if "geometric" in line)
    assert "recorded ones included" in included and "backward **4.00x** (geometric mean of 2, worst 2.00x)" in included
    assert "timed in this run" in alone and "backward **5.66x** (geometric mean of 2, worst 4.00x)" in alone
    assert "cudnn / fa4 (recorded)" in text
    assert "takes 1.000 / 4.000 ms in this run" in text


def test_real_and_drawn_calls_have_their_own_means_and_missing_peers_are_named():
    run = _run() | {"suite": "models", "absent": ["ffpa"]}
    run["rows"][2]["name"] = "drawn00-dense"
    real, drawn = (line for line in report.markdown(run).splitlines() if "timed in this run" in line)
    assert "real models" in real and "backward **5.66x**" in real
    assert "drawn calls" in drawn and "backward **0.50x**" in drawn
    assert "failed: flex on 3 of 3" in report.markdown(run) and "not installed: ffpa" in report.markdown(run)


def test_what_release_0_1_0_saved_opens_whole(capsys):
    saved = Path(__file__).with_name("bench-0.1.0.json")
    assert main(["bench", "--load", str(saved)]) == 0
    printed, rows = capsys.readouterr().out, json.loads(saved.read_text())["rows"]
    for row in rows:
        (line,) = (line for line in printed.splitlines() if line.startswith(f"| `{row['name']}`"))
        assert "{forward:.3f} / ".format(**row["results"]["anyattn"]) in line
    assert "forward + backward **1.25x** (geometric mean of 7, worst 0.75x)" in printed


def test_a_summary_has_the_means_and_no_rows(tmp_path):
    saved, page = tmp_path / "run.json", tmp_path / "page.md"
    saved.write_text(json.dumps(_run()))
    assert main(["bench", "--load", str(saved), "--summary", "--markdown", str(page)]) == 0
    assert "backward **4.00x**" in page.read_text() and "|" not in page.read_text()


def test_a_saved_run_replaces_its_own_section_and_draws_a_chart(tmp_path):
    pytest.importorskip("matplotlib")
    saved, page, chart = tmp_path / "run.json", tmp_path / "page.md", tmp_path / "chart.svg"
    saved.write_text(json.dumps(_run()))
    other = "<!-- bench: sweep cuda -->\nkept\n<!-- bench: end -->\n"
    page.write_text(f"before\n<!-- bench: workloads cuda -->\nstale\n<!-- bench: end -->\n{other}")
    filtered = _run() | {"backend": "triton", "rows": _run()["rows"][1:]}
    (second := tmp_path / "second.json").write_text(json.dumps(filtered))
    assert main(["bench", "--load", str(saved), str(second), "--markdown", str(page), "--plot", str(chart)]) == 0
    other += f"\n<!-- bench: workloads cuda triton -->\n{report.markdown(filtered)}\n<!-- bench: end -->\n"
    table = report.markdown(_run())
    assert page.read_text() == f"before\n<!-- bench: workloads cuda -->\n{table}\n<!-- bench: end -->\n{other}"
    assert "2.00x fa4 (recorded)" in chart.read_text()


def write_into(page, run, *arguments, encoding="utf-8"):
    (saved := page.with_name("run.json")).write_text(json.dumps(run), encoding)
    return main(["bench", "--load", str(saved), "--markdown", str(page), *arguments])


def test_the_rest_of_a_page_keeps_its_bytes(tmp_path):
    (page := tmp_path / "page.md").write_bytes(
        before := b"    code\r\n`<!-- bench: workloads cuda -->` is a marker\r\n"
    )
    for _ in range(2):
        assert write_into(page, _run(), encoding="utf-16") == 0
    section = f"\n<!-- bench: workloads cuda -->\n{report.markdown(_run())}\n<!-- bench: end -->\n"
    assert page.read_bytes() == before + section.replace("\n", "\r\n").encode()


@pytest.mark.parametrize("rest", ["", "<!-- bench: sweep cuda -->\nkept\n<!-- bench: end -->\n"])
def test_a_section_without_its_end_is_refused(tmp_path, capsys, rest):
    (page := tmp_path / "page.md").write_text(before := f"<!-- bench: workloads cuda -->\nmy own words\n{rest}")
    with pytest.raises(SystemExit):
        write_into(page, _run())
    assert "lacks a line <!-- bench: end -->" in capsys.readouterr().err and page.read_text() == before


def test_a_full_disk_leaves_the_page_as_it_was(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    (page := tmp_path / "page.md").write_text("my own words")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SystemExit):
        write_into(page, _run())
    assert page.read_text() == "my own words"


@pytest.mark.parametrize(
    "text", ["a|b", "`a` ``b", "<b>&amp;", "# *a* _b_ ~~c~~", "1. [a](b)", "$\\no{$", "a\n<!-- bench: end -->\n\x1b[2J"]
)
def test_a_saved_runs_text_stays_text(tmp_path, text):
    pytest.importorskip("matplotlib")
    parser = pytest.importorskip("markdown_it").MarkdownIt().enable(["table", "strikethrough"])

    def rendered(text):
        run = _run() | {"suite": "models", "command": text, "backend": text, "absent": [text]}
        run["machine"] |= {"device": text, "software": {text: text}}
        results = {"anyattn": {"both": 1, "backend": text, "note": text}, text: {"both": 2}}
        run["rows"][0] |= {"name": text, "results": results}
        (page := tmp_path / "page.md").unlink(missing_ok=True)
        for _ in range(2):
            assert write_into(page, run, "--plot", str(tmp_path / "chart.svg")) == 0
        opening, _, body = parser.render(page.read_text()).partition("\n")
        assert opening.index(">") == len(opening) - 1
        return body

    shown = text.replace("\n", " ").replace("\x1b", " ")
    assert rendered("WORD").replace("WORD", html.escape(shown)) == rendered(text)
    assert shown in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_a_device_that_torch_keeps_no_peak_for_is_timed_beside_plain_torch(monkeypatch):
    class OnMps(torch.Tensor):
        device = torch.device("mps")

    monkeypatch.setattr(torch.mps, "synchronize", lambda: None)
    x = torch.ones(2).as_subclass(OnMps).requires_grad_()
    assert timing.time_passes(torch.sin, [x], timing.device_ms).keys() == {"forward", "both"}
    for workload in BY_NAME.values():
        assert peers.serving(peers.PEERS, workload, x.device) == peers.serving(peers.PEERS, workload, CPU)


@pytest.mark.parametrize("path", ["suite", "machine/platform", "machine/software", "rows/0/seed", "rows/2/recorded"])
def test_a_saved_run_that_lacks_a_field_is_refused_by_its_name(path, tmp_path, capsys):
    *parents, field = path.split("/")
    place = run = _run()
    for key in parents:
        place = place[int(key) if key.isdecimal() else key]
    del place[field]
    (saved := tmp_path / "run.json").write_text(json.dumps(run))
    with pytest.raises(SystemExit):
        main(["bench", "--load", str(saved)])
    assert f"lacks the field '{field}'" in capsys.readouterr().err


@pytest.mark.parametrize("value", ["1.5", None, -1, torch.nan, torch.inf])
def test_a_saved_figure_that_is_no_measurement_is_named(value, tmp_path, capsys):
    run = _run()
    run["rows"][1]["results"]["cudnn"]["both"] = value
    with pytest.raises(SystemExit):
        write_into(tmp_path / "page.md", run)
    assert f"'both' of 'cudnn' on 'vit-dense' is {value!r}" in capsys.readouterr().err


def test_a_saved_run_may_have_its_whole_numbers_rewritten():
    assert report.markdown(json.loads(json.dumps(_run()), parse_int=float)) == report.markdown(_run())


@on_cpu
def test_names_may_be_typed_loosely(tmp_path):
    typed = "--only", " SFT-p*, vit-dense", "--seed", "3,4,03", "--peers", "Loop", "--backend", " Reference "
    _, run = bench(tmp_path, *typed, "--tokens", 128)
    expected = [("vit-dense", ["anyattn"]), ("sft-packed", ["anyattn", "loop"])]
    assert [(row["seed"], row["name"], list(row["results"])) for row in run["rows"]] == [
        (seed, *rest) for seed in (3, 4) for rest in expected
    ]
    assert run["rows"][1]["results"]["anyattn"]["backend"] == "reference"


@on_cpu
def test_a_backend_may_be_banned_and_a_peer_may_be_missing(tmp_path, capsys):
    _, run = bench(tmp_path, "--only", "sft-packed", "--backend", "-cpu,-triton", "--peers", "fa4", "--tokens", 128)
    assert run["rows"][0]["results"]["anyattn"]["backend"] == "reference"
    assert "not timed: fa4" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("--only sft", "matches no row"),
        ("--peers fa9", "unknown peers"),
        ("--backend nope", "unknown backends"),
        ("--seed one", "whole numbers"),
        (f"--seed {2**64} --only vit-dense --tokens 128", "whole numbers"),
        ("--jobs 0", "at least 1"),
        ("--tokens 5", "at least 128"),
        ("--suite steps --steps 1", "at least 2"),
        ("--suite steps --peers flex", "known ones are sdpa, flattened"),
        ("--timeout 0", "above 0"),
        ("--json missing/run.json", "missing"),
        ("--markdown missing/page.md", "missing"),
        ("--only none --markdown .", "it is a folder"),
        ("--only none --json a --markdown ./a", "the same file"),
        ("--load other.json --markdown other.json", "the same file"),
        ("--only none --plot chart.txt", "a picture"),
        ("--load deep.json", "not a file that --json wrote"),
        ("--load other.json", "not a file that --json wrote"),
        ("--load empty.json", "not a file that --json wrote"),
    ],
)
def test_bad_options_name_their_cause(arguments, cause, capsys, tmp_path, monkeypatch):
    if "--plot" in arguments:
        pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("[1]")
    (tmp_path / "deep.json").write_text("[" * 10**5)
    (tmp_path / "empty.json").write_text("")
    with pytest.raises(SystemExit) as stopped:
        main(["bench", *arguments.split()])
    assert stopped.value.code == 2 and cause in capsys.readouterr().err.splitlines()[-1]
