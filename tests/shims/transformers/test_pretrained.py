"""Pretrained models give eager's outputs and gradients, and the examples and the benchmark run."""

import copy
import re
import runpy
import sys
import warnings
from pathlib import Path

import pytest
import torch

from tests.harness import DEVICE
from tests.shims.transformers.models import assert_near, assert_same, positions, separately, transformers, unpad_model

ROOT = Path(__file__).parents[3]
TEXTS = ["Attention is all you need, or so the title says.", "Padding is waste.", "Two documents never meet."]


def load(kind, name):
    ours = kind.from_pretrained(name, attn_implementation="anyattn", dtype=torch.float32).to(DEVICE)
    eager = copy.deepcopy(ours)
    for part in eager.modules():  # T5's stacks have configurations of their own
        if isinstance(part, transformers.PreTrainedModel):
            part.set_attn_implementation("eager")
    return ours, eager


def encode(name, texts, **options):
    return transformers.AutoTokenizer.from_pretrained(name, **options)(texts, padding=True, return_tensors="pt")


def logits(ours, eager, calls, **inputs):
    """Both models' logits. Only the first may reach anyattn."""
    inputs = {name: x.to(DEVICE) for name, x in inputs.items()}
    expected, before = eager(**inputs).logits, len(calls)
    got = ours(**inputs).logits
    assert before == 0 < len(calls)
    return got, expected


@pytest.mark.hub
def test_smollm2(calls):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, eager = load(transformers.AutoModelForCausalLM, name)
    batch = encode(name, TEXTS, padding_side="left").to(DEVICE)
    keep, (got, expected) = batch.attention_mask.bool(), logits(ours, eager, calls, **batch)
    assert_same(ours, got[keep], eager, expected[keep])
    ids, lengths = batch.input_ids[keep][None], keep.sum(1).tolist()
    with torch.no_grad():
        assert_near(ours(ids, position_ids=positions(*lengths)).logits, separately(eager, ids, lengths))
    assert len(unpad_model(ours).unpadded) == 30
    assert_same(ours, ours(**batch).logits[keep], eager, eager(**batch).logits[keep])
    assert torch.equal(*(model.generate(**batch, max_new_tokens=4, do_sample=False) for model in (ours, eager)))


@pytest.mark.hub
def test_bert(calls):
    name = "google-bert/bert-base-uncased"
    ours, eager = load(transformers.AutoModelForMaskedLM, name)
    got, expected = logits(ours, eager, calls, **encode(name, TEXTS))
    assert_same(ours, got, eager, expected)


@pytest.mark.hub
def test_t5(calls):
    name = "google-t5/t5-small"
    ours, eager = load(transformers.AutoModelForSeq2SeqLM, name)
    got, expected = logits(ours, eager, calls, **encode(name, TEXTS), labels=encode(name, TEXTS[::-1]).input_ids)
    assert_same(ours, got, eager, expected)


@pytest.mark.hub
def test_vit(calls):
    ours, eager = load(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224")
    got, expected = logits(ours, eager, calls, pixel_values=torch.randn(1, 3, 224, 224))
    assert_same(ours, got, eager, expected)


def run_script(monkeypatch, capsys, name, arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
    runpy.run_path(str(ROOT / name), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.hub
def test_finetune_example(monkeypatch, capsys, calls):
    pytest.importorskip("accelerate")
    arguments = "--model distilbert/distilgpt2 --steps 3 --documents 4 --max-length 24"
    printed = run_script(monkeypatch, capsys, "examples/finetune_transformers.py", arguments)
    before, after = map(float, re.search(r"held-out loss: (\S+) -> (\S+)", printed).groups())
    assert after < before
    assert "6 of 6 layers skip the padding" in printed
    assert calls
    assert all(call["packing"].count >= 4 for call in calls)


def test_grpo_example(monkeypatch, capsys):
    """The example itself exits with an error if the two ways disagree."""
    printed = run_script(
        monkeypatch, capsys, "examples/grpo_shared_prefix.py", "--prompt-length 48 --response-length 8"
    )
    assert int(re.search(r"(-?\d+)% of the memory", printed)[1]) > 50


@pytest.mark.skipif(DEVICE.type != "cpu", reason="it is for a CPU")
def test_the_survey_of_architectures(monkeypatch, capsys, tmp_path):
    arguments = f"{tmp_path / 'results.jsonl'} --only llama bloom vit"
    with warnings.catch_warnings():  # it changes the filters
        printed = run_script(monkeypatch, capsys, "benchmarks/transformers_architectures.py", arguments)
    assert "1 unpadded, 1 padded, 1 not text" in printed


def test_the_benchmark_of_shared_prefixes(monkeypatch, capsys):
    losses = [
        *map(
            float,
            re.findall(r"loss (\S+)", run_script(monkeypatch, capsys, "benchmarks/shared_prefix_step.py", "--tiny")),
        )
    ]
    assert losses == pytest.approx(losses[:1] * 3, abs=2e-2)
