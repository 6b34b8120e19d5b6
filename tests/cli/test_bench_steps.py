"""`anyattn bench --suite steps`."""

import json

import pytest
import torch

from anyattn.cli import main
from anyattn.cli.bench import report, steps
from anyattn.cli.bench.check import WrongResultError

pytest.importorskip("transformers")
CPU = torch.device("cpu")
ROWS = {row.name: row for row in steps.rows(0, 256, 2, list(steps.PEERS))}


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, the benchmark itself is the test")
def test_every_contender_is_right_and_timed(tmp_path):
    arguments = f"bench --suite steps --tokens 256 --steps 2 --only qwen* bert-base --json {tmp_path / 'run.json'}"
    assert main(arguments.split()) == 0
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    timed = [[name for name, figures in row["results"].items() if figures.get("step", 0) > 0] for row in rows]
    assert timed == [["anyattn", "anyattn-no-logits", "sdpa", "flattened"]] * 2


@pytest.mark.parametrize("name", ["qwen3-0.6b", "bert-base"])
def test_the_check_catches_rows_that_see_each_other(name, monkeypatch):
    ROWS[name].check(steps.FLATTENED, CPU)
    collate = steps.flattened.collate

    def as_one_sequence(batch):
        flat = collate(batch)
        return flat | {"cu_seq_lens_q": flat["cu_seq_lens_q"][[0, -1]]}

    monkeypatch.setattr(steps.flattened, "collate", as_one_sequence)
    with pytest.raises(WrongResultError):
        ROWS[name].check(steps.FLATTENED, CPU)


def test_batches_differ_and_are_about_half_padding():
    batches = steps.TRAININGS[0].batches(0)
    masks = [batch["attention_mask"] for batch in batches]
    assert len({int(mask.sum()) for mask in masks}) == len(batches)
    assert 0.4 < sum(mask.sum() for mask in masks) / sum(mask.numel() for mask in masks) < 0.6
    assert all((batch["labels"][mask == 0] == -100).all() for batch, mask in zip(batches, masks))


def test_the_means_are_over_padded_sdpa_and_leave_out_the_small_batch():
    def row(name, ours):
        results = {
            "anyattn": {"step": ours, "megabytes": 1024.0, "compiled": 2},
            "anyattn-no-logits": {"error": "wrong"},
            "sdpa": {"step": 80.0, "megabytes": 4096.0, "compiled": 0},
            "flattened": {"step": 1.0},
        }
        return {"name": name, "seed": 0, "results": results, "recorded": {}}

    rows = [row("one", 40.0), row("two", 10.0), row("bert-base-small", 160.0)]
    machine = {"platform": "cuda", "device": "A card", "software": {}}
    text = report.markdown({"suite": "steps", "command": "anyattn bench", "machine": machine, "rows": rows})
    assert "`unpad_model` over padded `sdpa`: **4.00x** (geometric mean of 2, worst 2.00x), in 25% of its" in text
    assert "160.0 (0.50x), 1.0 GiB" in text
    assert "anyattn failed on `one`, `two`" in text
