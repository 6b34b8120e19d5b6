"""Tiny random models give eager's outputs and gradients."""

import random
from types import SimpleNamespace

import pytest
import torch

import anyattn as aa
from tests.harness import DEVICE
from tests.shims.transformers.models import (
    CONFIGS,
    DECODERS,
    ENCODERS,
    NO_DROPOUT,
    OLD,
    VOCAB,
    assert_match,
    assert_near,
    assert_same,
    gemma3,
    llava,
    pair,
    pair_of,
    positions,
    qwen_vl,
    rows,
    separately,
    tokens,
    transformers,
)

PADDINGS = {
    "none": ("1111111111", "1111111111"),
    "right": ("1111111000", "1111111111"),
    "left": ("0001111111", "0111111111"),
    "gapped": ("1100111011", "0111111100"),
}
LENGTHS = [7, 1, 6]


def offsets(lengths):
    cu = aa.Packing.from_lengths(lengths).cu_seqlens.to(DEVICE)
    return {"cu_seq_lens_q": cu, "cu_seq_lens_k": cu.clone(), "max_length_q": 1, "max_length_k": 1}


def assert_no_square_mask(calls):
    assert calls
    assert all(call.get("bias") is None for call in calls)
    assert all(not isinstance(call.get("mask"), torch.Tensor) or call["mask"].shape[2] == 1 for call in calls)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", DECODERS)
def test_padded_decoder(name, padding, calls):
    mask = rows(*PADDINGS[padding])
    assert_match(*pair(name), mask.bool(), input_ids=tokens(2, 10), attention_mask=mask)
    assert_no_square_mask(calls)


@pytest.mark.parametrize("padding", ["right", "left", "gapped"])
@pytest.mark.parametrize("name", ["gemma2", "gpt2"])
@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_without_our_kernels_long_rows_leave_their_padded_queries_out(name, padding, calls, monkeypatch):
    monkeypatch.setattr("anyattn.shims.transformers.mask.SHORT_ROW", 9)
    monkeypatch.setattr("anyattn.shims.transformers.mask.triton", SimpleNamespace(serves=lambda device: False))
    (ours, eager), mask = pair(name, **NO_DROPOUT), rows(*PADDINGS[padding])
    ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert_match(ours, eager, mask.bool(), input_ids=tokens(2, 10), attention_mask=mask)
    assert calls[1]["q"][0] == mask.sum()


@pytest.mark.parametrize("name", ["gemma2", "bert"])
def test_with_our_kernels_no_length_or_padding_changes_the_kind_of_call(name, calls, monkeypatch):
    """Each kind is a kernel to compile."""
    monkeypatch.setattr("anyattn.shims.transformers.mask.triton", SimpleNamespace(serves=lambda device: True))
    ours, kinds = pair(name, max_position_embeddings=1100)[0], []
    for length, real in [(3, 3), (70, 9), (1100, 1050)]:
        with torch.no_grad():
            ours(tokens(1, length), (torch.arange(length, device=DEVICE) < real)[None])
        kinds.append([(call["window"], call.get("packing") is None, call.get("mask") is None) for call in calls[-2:]])
    assert kinds[0] == kinds[1] == kinds[2]


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", ENCODERS)
def test_padded_encoder_matches_at_the_padding_too(name, padding, calls):
    mask = rows(*(text.replace("000", "010") for text in PADDINGS[padding]))  # every window holds a real key
    assert_match(*pair(name), input_ids=tokens(2, 10), attention_mask=mask)
    assert_no_square_mask(calls)


@pytest.mark.parametrize("marks", ["ids", "ids, no cache", "ids, all ones", "offsets", "offsets, all ones", "packing"])
@pytest.mark.parametrize("name", DECODERS)
def test_no_token_sees_another_document(name, marks, calls):
    if name == "llama4_text" and marks == "ids, no cache" and transformers.__version__.startswith("5.17"):
        pytest.skip("this version counts chunks from the row's start, under eager too")
    (ours, eager), ids = pair(name), tokens(1, 14)
    inputs = {"position_ids": positions(*LENGTHS), "use_cache": "no cache" not in marks}
    inputs |= {"attention_mask": torch.ones_like(ids)} if "all ones" in marks else {}
    inputs |= offsets(LENGTHS) if "offsets" in marks else {}
    inputs = {"packing": aa.Packing.from_lengths(LENGTHS)} if marks == "packing" else inputs
    assert_same(ours, ours(ids, **inputs).logits, eager, separately(eager, ids, LENGTHS))
    assert_no_square_mask(calls)
    assert len({id(call["packing"]) for call in calls}) == 1


def test_offsets_alone_mark_documents():
    (ours, eager), ids = pair("llama"), tokens(2, 7)
    assert_same(ours, ours(ids, **offsets(LENGTHS)).logits, eager, separately(eager, ids, LENGTHS))


@pytest.mark.parametrize("marks", ["ids", "offsets", "packing"])
@pytest.mark.parametrize("name", ENCODERS)
def test_packed_encoder(name, marks):
    (ours, eager), ids = pair(name), tokens(1, 14)
    inputs = {"ids": {}, "offsets": offsets(LENGTHS), "packing": {"packing": aa.Packing.from_lengths(LENGTHS)}}[marks]
    got = ours(ids, position_ids=positions(*LENGTHS), **inputs).logits
    assert_same(ours, got, eager, separately(eager, ids, LENGTHS))


@pytest.mark.parametrize("name", ["mistral", "gemma2", "llama4_text"])
def test_random_rows_of_documents_and_padding(name):
    (ours, eager), draw = pair(name), random.Random(0)
    for _ in range(8):
        ids, mask, places, lengths = tokens(3, 16), torch.zeros(3, 16), torch.zeros(3, 16, dtype=torch.long), []
        for row in range(3):
            start = draw.choice([0, 0, 2])
            while start + (length := draw.randint(1, 9)) <= 16:
                mask[row, start : start + length], places[row, start : start + length] = 1, torch.arange(length)
                start, lengths = start + length + draw.choice([0, 0, 0, 1]), [*lengths, length]
        keep = mask.bool().to(DEVICE)
        with torch.no_grad():
            got = ours(ids, attention_mask=mask.to(DEVICE), position_ids=places.to(DEVICE)).logits
            assert_near(got[keep], separately(eager, ids[keep], lengths))


def test_packing_overrides_position_ids():
    (ours, eager), ids, places = pair("llama"), tokens(1, 8), positions(3, 5)
    got = ours(ids, position_ids=places, packing=aa.Packing.from_lengths([8]), use_cache=False).logits
    assert_same(ours, got, eager, eager(ids, position_ids=places, attention_mask=torch.ones_like(ids)).logits)


@pytest.mark.parametrize("padding", ["left", "gapped"])
def test_packing_from_a_mask(padding):
    (ours, eager), ids, mask = pair("mistral"), tokens(2, 10), rows(*PADDINGS[padding])
    packing, keep = aa.Packing.from_mask(mask), mask.bool()
    assert_same(ours, ours(ids, packing=packing).logits[keep], eager, eager(ids, mask).logits[keep])
    got = ours(aa.unpad(ids, packing)[None], packing=packing).logits[0]
    assert_same(ours, got, eager, separately(eager, ids[keep], mask.sum(1).tolist()))


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", *["gpt2"] * (not OLD)])
def test_shared_prefixes(name, use_cache):
    (ours, eager), packing = pair(name), aa.Packing.from_groups([5, 2], [[3, 6], [1]])
    ids = tokens(packing.total)
    keep = aa.pad(torch.ones_like(ids), packing).bool()
    got = aa.pad(ours(ids[None], packing=packing, use_cache=use_cache).logits[0], packing)
    assert_same(ours, got[keep], eager, eager(aa.pad(ids, packing)).logits[keep])


@pytest.mark.parametrize("additive", [False, True])
def test_custom_mask_overrides_causality_windows_and_position_ids(additive):
    (ours, eager), ids = pair("mistral"), tokens(2, 9)
    visible = (torch.rand(2, 1, 9, 9) < 0.5).to(DEVICE) | torch.eye(9, dtype=torch.bool, device=DEVICE)
    bias = torch.where(visible, torch.randn(9, device=DEVICE) * additive, torch.finfo().min)
    got = ours(ids, attention_mask=bias if additive else visible, position_ids=positions(4, 5)).logits
    assert_same(ours, got, eager, eager(ids, attention_mask=bias, position_ids=positions(4, 5)).logits)


@pytest.mark.parametrize("decoded", [10, 4], ids=["equal lengths", "fewer queries"])
@pytest.mark.parametrize("name", ["t5", "bart"])
def test_cross_attention_and_position_bias(name, decoded):
    inputs = {"input_ids": tokens(2, 10), "attention_mask": rows(*PADDINGS["right"])}
    assert_match(*pair(name), decoder_input_ids=tokens(2, decoded), **inputs)


def test_documents_of_a_decoder_do_not_cut_its_cross_attention():
    config = transformers.GPT2Config(**CONFIGS["gpt2"], add_cross_attention=True)
    (ours, eager), ids = pair_of(transformers.AutoModelForCausalLM, config), tokens(1, 9)
    states = {"encoder_hidden_states": torch.randn(1, 9, 32, device=DEVICE)}
    expected = torch.cat([eager(part, **states).logits for part in ids.split([4, 5], 1)], 1)
    assert_same(ours, ours(ids, position_ids=positions(4, 5), **states).logits, eager, expected)


def test_a_decoder_made_bidirectional():
    mask = rows(*PADDINGS["right"])
    assert_match(*pair("gemma2", is_causal=False), input_ids=tokens(2, 10), attention_mask=mask)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gemma2", "gpt2"])  # GPT-2 passes its mask by position, so it is detached
@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_gradient_checkpointing(name, reentrant, calls):
    (ours, eager), ids = pair(name, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0), tokens(1, 14)
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(ours, ours(ids, position_ids=positions(*LENGTHS)).logits, eager, separately(eager, ids, LENGTHS))
    assert len(calls) == 4
    assert len({id(call["packing"]) for call in calls}) == 1


def test_dropout_applies_only_in_training(calls):
    ours, _ = pair("llama", attention_dropout=0.25)
    ours(tokens(1, 4))
    ours.train()(tokens(1, 4))
    assert [call["dropout"] for call in calls] == [0, 0, 0.25, 0.25]


def test_image_spans_need_no_square_mask(calls):
    (models, inputs), mask = gemma3(), rows(*PADDINGS["left"])
    assert_match(*models, mask.bool(), attention_mask=mask, **inputs)
    if not OLD:  # there, each model has a mask function of its own
        assert_no_square_mask(calls)


@pytest.mark.parametrize("marks", ["ids", "packing", "offsets"])
def test_each_packed_document_has_its_own_image_spans(marks, calls):
    (ours, eager), inputs = gemma3()
    inputs["input_ids"][1] = inputs["input_ids"][1].roll(-3)
    inputs["token_type_ids"][1] = inputs["token_type_ids"][1].roll(-3)
    flat = {**inputs, **{name: inputs[name].view(1, 20) for name in ("input_ids", "token_type_ids")}}
    flat |= {"ids": {}, "packing": {"packing": aa.Packing.from_lengths([10, 10])}, "offsets": offsets([10, 10])}[marks]
    got = ours(**flat, position_ids=positions(10, 10), use_cache=False).logits
    assert_same(ours, got.view(2, 10, -1), eager, eager(**inputs).logits)
    if not OLD:
        assert_no_square_mask(calls)


def test_a_tree_is_refused_beside_chunks():
    with pytest.raises(ValueError, match="a position bias or chunks"):
        pair("llama4_text")[0](tokens(1, 6), packing=aa.Packing.from_groups([2], [[2, 2]]))


def test_a_vision_tower_attends_to_all_its_images_at_once(calls):
    (models, inputs), mask = qwen_vl(), rows(*PADDINGS["left"])
    assert_match(*models, mask.bool(), attention_mask=mask, **inputs)
    assert len(calls) == 4 or OLD  # transformers 4 compares the whole name, so its towers loop


def test_a_vision_towers_offsets_do_not_vouch_for_text_layers_that_drop_a_tree():
    (ours, _), inputs = qwen_vl()
    flat = {name: x.view(1, 20) if x.shape == (2, 10) else x for name, x in inputs.items()}
    for layer in ours.model.language_model.layers:
        layer.register_forward_pre_hook(lambda _, args, named: (args, named | {"packing": None}), with_kwargs=True)
    with pytest.raises(ValueError, match="does not hand packing on"):
        ours(**flat, position_ids=positions(20).expand(3, 1, -1), packing=aa.Packing.from_groups([10], [[5, 5]]))


@pytest.mark.parametrize("axes", [3, 4])
def test_documents_by_positions_on_several_axes(axes):
    (ours, eager), ids = qwen_vl()[0], tokens(1, 14)
    got = ours(ids, position_ids=positions(*LENGTHS).expand(axes, 1, -1)).logits
    assert_same(ours, got, eager, separately(eager, ids, LENGTHS))


@pytest.mark.parametrize("build", [qwen_vl, llava])
def test_the_offsets_of_the_text_do_not_reach_a_vision_tower(build):
    (ours, eager), inputs = build()
    flat = {name: x.view(1, 20) if x.shape == (2, 10) else x for name, x in inputs.items()}
    if build is llava:
        flat["position_ids"] = positions(10, 10)
    else:
        expected = eager.model.get_rope_index(**{name: x for name, x in inputs.items() if name != "pixel_values"})[0]
        flat["position_ids"] = expected.reshape(3, 1, 20)
    assert_same(ours, ours(**flat, **offsets([10, 10])).logits.view(2, 10, -1), eager, eager(**inputs).logits)


def test_an_encoder_whose_positions_begin_at_two():
    (ours, eager), ids = pair("roberta", pad_token_id=1), tokens(1, 5)
    got = ours(ids, position_ids=positions(3, 2) + 2).logits
    assert_same(ours, got, eager, separately(eager, ids, [3, 2]))


def test_a_model_with_its_own_attention_gets_eagers_mask(calls):
    config = transformers.BloomConfig(vocab_size=VOCAB, hidden_size=32, n_head=2, initializer_range=0.3)
    models, mask = pair_of(transformers.AutoModelForCausalLM, config), rows(*PADDINGS["left"])
    assert_match(*models, input_ids=tokens(2, 10), attention_mask=mask)
    assert not calls


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss", "llama4_text", "t5", "bart"])
def test_generate(name, cache, padded):
    if (name, cache) == ("llama4_text", "static") and transformers.__version__.startswith("5.17"):
        pytest.skip("this version cannot build the mask, under eager either")
    mask = rows("000111", "111111") if padded else rows("111111", "111111")
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    ids = tokens(2, 6)
    got, expected = (model.generate(ids, attention_mask=mask, **options) for model in pair(name))
    assert_near(torch.stack(got.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "llama4_text"])
def test_several_tokens_at_a_time_on_a_cache(name, cache):
    (ours, eager), ids, mask = pair(name), tokens(2, 12), rows("001111111111", "111101111111")
    kind = transformers.DynamicCache if cache == "dynamic" else transformers.StaticCache
    past = kind(config=ours.config, **({} if cache == "dynamic" else {"max_cache_len": 16}))
    with torch.no_grad():
        steps = [ours(ids[:, a:b], mask[:, :b], None, past).logits for a, b in [(0, 3), (3, 8), (8, 9), (9, 12)]]
        assert_near(torch.cat(steps, 1)[mask.bool()], eager(ids, mask).logits[mask.bool()])
