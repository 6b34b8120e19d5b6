"""torch.compile traces a whole model, and a layer at a time."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import anyattn as aa
from tests.shims.transformers.models import (
    OLD,
    assert_near,
    assert_same,
    batch,
    gemma3,
    pair,
    positions,
    rows,
    separately,
    tokens,
    unpad_model,
    unpadded,
)


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def compiled(model):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(model, fullgraph=True, backend=counter), counter


def assert_lean(counter, length):
    """One graph, with no value read on the host and no `[S, S]` tensor."""
    assert counter.frame_count == 1
    for module in counter.graphs[0].modules() if torch.__version__ >= "2.11" else ():
        for node in module.graph.nodes:
            assert node.target not in ("item", "nonzero")
            if isinstance(value := node.meta.get("example_value"), torch.Tensor):
                assert value.shape[-2:] != (length, length) or value.stride()[-2:] == (0, 0)


@pytest.mark.parametrize("marks", ["ids", "ids, no cache", "packing"])
def test_packed_rows_whose_documents_change(marks):
    if marks == "ids" and torch.__version__ < "2.8":
        pytest.skip("this compiler cannot trace transformers' own cache")
    (ours, eager), ids = pair("gemma2", use_cache=False), tokens(1, 14)
    model, counter = compiled(ours)
    for lengths in ([7, 1, 6], [2, 9, 3]):
        inputs = {"position_ids": positions(*lengths), "use_cache": "no cache" not in marks}
        if marks == "packing":
            inputs = {"packing": aa.Packing.from_cu_seqlens(torch.tensor([0, *lengths]).cumsum(0)).to(ids.device)}
        assert_same(ours, model(ids, **inputs).logits, eager, separately(eager, ids, lengths))
    assert_lean(counter, 14)


@pytest.mark.parametrize("name", ["gemma2", "bert"])
def test_padding_that_changes(name):
    (ours, eager), ids = pair(name, use_cache=False), tokens(2, 9)
    model, counter = compiled(ours)
    for mask in (rows("111110000", "001111111"), rows("110011101", "111111111")):
        assert_same(ours, model(ids, mask).logits[mask.bool()], eager, eager(ids, mask).logits[mask.bool()])
    assert_lean(counter, 9)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_checkpointing_and_dynamic_lengths():
    ours, eager = pair("gpt2", num_hidden_layers=1, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    counter = CompileCounterWithBackend("aot_eager")
    model = torch.compile(ours, fullgraph=True, dynamic=True, backend=counter)
    compilations = []
    for lengths in ([7, 6], [2, 9, 8]):
        ids = tokens(1, sum(lengths))
        got = model(ids, position_ids=positions(*lengths), use_cache=False).logits
        assert_same(ours, got, eager, separately(eager, ids, lengths))
        compilations.append(counter.frame_count)
    assert compilations[0] == compilations[1]


def test_shared_prefixes_on_layers_compiled_one_by_one():
    (ours, eager), packing = pair("mistral"), aa.Packing.from_groups([5], [[3, 6]])
    for layer in ours.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    ids = tokens(packing.total)
    keep = aa.pad(torch.ones_like(ids), packing).bool()
    got = aa.pad(ours(ids[None], packing=packing, use_cache=False).logits[0], packing)
    assert_same(ours, got[keep], eager, eager(aa.pad(ids, packing)).logits[keep])


@pytest.mark.skipif(OLD, reason="transformers 4 evaluates a window under vmap, which torch 2.7 cannot export")
def test_export():
    (ours, eager), ids, mask = pair("mistral", use_cache=False), tokens(2, 9), rows("111110000", "001111111")
    exported = torch.export.export(ours, (ids, torch.ones_like(mask))).module()
    assert_near(exported(ids, mask).logits[mask.bool()], eager(ids, mask).logits[mask.bool()])


def test_generate_with_a_static_cache():
    (ours, eager), ids, mask = pair("llama", num_hidden_layers=1), tokens(2, 6), rows("000111", "111111")
    ours.forward, counter = compiled(ours.forward)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": "static", "disable_compile": True}
    options |= {"attention_mask": mask, "output_logits": True, "return_dict_in_generate": True}
    got, expected = (torch.stack(model.generate(ids, **options).logits) for model in (ours, eager))
    assert_near(got, expected)
    assert counter.frame_count == 2  # the prompt, and every later step


@pytest.mark.parametrize("unpads", [False, True])
def test_layers_compiled_around_a_checkpoint(unpads):
    """Their mask is as small as anywhere, and new batches compile nothing."""
    ours, eager = unpadded("gpt2")[:2] if unpads else pair("gpt2")
    counter, layers = CompileCounterWithBackend("aot_eager"), ours.transformer.h
    for place, layer in enumerate(layers):
        layers[place] = torch.compile(checkpoint_wrapper(layer), backend=counter, fullgraph=True)
    for mask in (
        rows("1" * 11, "1" * 5 + "0" * 6),
        rows("1" * 9 + "00", "0" * 8 + "111"),
        rows("1" * 10 + "0", "1" + "0" * 10),
    ):
        inputs, keep = {"input_ids": tokens(2, 11), "attention_mask": mask, "use_cache": False}, mask.bool()
        assert_same(ours, ours(**inputs).logits[keep], eager, eager(**inputs).logits[keep])
    assert_lean(counter, 11)
    assert any(x.shape[0] == 1 for x in inputs_of(counter) if x.shape[-1:] == (32,) and x.dim() == 3) == unpads


def inputs_of(counter):
    values = [node.meta["example_value"] for node in counter.graphs[0].graph.find_nodes(op="placeholder")]
    return [value for value in values if isinstance(value, torch.Tensor)]


def test_a_whole_compiled_model_keeps_its_padding_and_its_results():
    (ours, eager, _), inputs = unpadded("llama", logits=False), batch()
    model, counter = compiled(ours.train())
    got = model(**inputs, use_cache=False)
    assert got.logits is None
    assert_same(ours, got.loss, eager, eager(**inputs).loss)
    assert_lean(counter, 10)


def test_image_spans_on_compiled_layers():
    (ours, eager), inputs = gemma3()
    unpad_model(ours)
    for layer in ours.model.language_model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    keep = rows("1111111110", "0111111100").bool()
    inputs |= {"attention_mask": keep, "use_cache": False}
    assert_same(ours, ours(**inputs).logits[keep], eager, eager(**inputs).logits[keep])
