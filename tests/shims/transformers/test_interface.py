"""The mask and attention functions, called as models call them."""

import random
from types import SimpleNamespace

import pytest
import torch

import anyattn as aa
from anyattn.shims.transformers.calls import Call, Step, running
from tests import oracle
from tests.harness import DEVICE
from tests.shims.transformers.models import (
    DECODER,
    OLD,
    VOCAB,
    Largest,
    assert_near,
    assert_same,
    pair,
    pair_of,
    positions,
    rows,
    separately,
    syncs,
    tokens,
    transformers,
)

masks = transformers.masking_utils
attend = transformers.AttentionInterface()["anyattn"]
make_mask = transformers.AttentionMaskInterface()["anyattn"]
needs_version_5 = pytest.mark.skipif(OLD, reason="transformers 4 has other mask functions and models")
LAYER = SimpleNamespace(is_causal=True)


def within_a_forward(*args, **kwargs):
    """The mask of a model that only passes it on."""
    running.call = Call(SimpleNamespace(_supports_flash_attn=True, config=transformers.LlamaConfig()), {}, Step({}))
    try:
        return make_mask(*args, **kwargs)
    finally:
        running.call = None


def qkv(batch=2, queries=6, keys=6):
    shapes = (2, queries, 16), (1, keys, 16), (1, keys, 32)
    return [torch.randn(batch, *shape, device=DEVICE) for shape in shapes]


def formula(tensors, **options):
    return oracle.attention(*(x.transpose(1, 2) for x in tensors), **options)[0]


def random_function(draw, batch, length, whole):
    """Built as transformers builds them, often with a part that no band describes."""
    size = draw.randint(1, 5)
    labels = (torch.rand(batch, length) < 0.3).cumsum(1).to(DEVICE)
    function = draw.choice(
        [
            masks.causal_mask_function,
            masks.bidirectional_mask_function,
            masks.sliding_window_causal_mask_function(size),
            masks.sliding_window_bidirectional_mask_function(size),
            masks.sliding_window_overlay(size),
            masks.and_masks(masks.sliding_window_overlay(2), masks.sliding_window_bidirectional_mask_function(size)),
            lambda b, h, q, k: k <= q - 1,
            lambda b, h, q, k: q >= 2,
            lambda b, h, q, k: torch.abs(q - k) % 2 == 0,
        ]
    )
    if draw.random() < 0.2:
        function = masks.or_masks(function, masks.blockwise_overlay(labels - 1))
    if whole and draw.random() < 0.4:
        function = masks.and_masks(function, masks.packed_sequence_mask_function(labels))
    return function


@needs_version_5
@pytest.mark.parametrize("seed", range(4))
def test_random_masks_mean_what_they_mean_to_eager(seed):
    draw = random.Random(seed)
    for _ in range(60):
        queries, past, dropped, unwritten = draw.choice([1, 4, 7]), *(draw.choice([0, 0, 3]) for _ in range(3))
        keys, padding = past + queries + unwritten, (torch.rand(2, dropped + past + queries) < 0.7).to(DEVICE)
        offset = torch.tensor(dropped + past, device=DEVICE) if draw.random() < 0.2 else dropped + past
        arguments = {
            **{"batch_size": 2, "q_length": queries, "kv_length": keys, "q_offset": offset, "kv_offset": dropped},
            "mask_function": random_function(draw, 2, dropped + keys, dropped + keys == queries),
            "attention_mask": draw.choice([None, padding, padding.sort(1).values]),
            "device": DEVICE,
        }
        visible = masks.sdpa_mask(**arguments, allow_is_causal_skip=False)
        real = ... if arguments["attention_mask"] is None else arguments["attention_mask"][:, -queries:]
        assert torch.equal(make_mask(**arguments)[:, 0][real], masks.eager_mask(**arguments)[:, 0][real])
        mask, tensors = within_a_forward(**arguments), qkv(2, queries, keys)
        assert not mask.is_floating_point()
        offset += 100  # as a static cache does, in place
        got, expected = attend(LAYER, *tensors, mask.clone())[0], formula(tensors, mask=visible)
        torch.testing.assert_close(got[real], expected[real], atol=1e-4, rtol=1e-4)


@needs_version_5
def test_a_models_own_function_is_evaluated():
    config, embeds, tensors = pair("llama")[0].config, torch.empty(2, 6, 0, device=DEVICE), qkv()
    labels = torch.tensor([[0, 1, 0, 1, 0, 1]] * 2, device=DEVICE)  # like documents, but not contiguous
    function = masks.packed_sequence_mask_function(labels)
    mask = masks.create_causal_mask(config, embeds, None, None, and_mask_function=function)
    visible = labels[:, None, :, None] == labels[:, None, None]
    assert_near(attend(LAYER, *tensors, mask)[0], formula(tensors, mask=visible, causal=True))


def test_an_edit_to_the_mask_counts():
    mask, tensors = make_mask(2, 6, 6, device=DEVICE), qkv()
    mask[:, :, :, :3] = 0
    visible = torch.ones(6, 6, dtype=torch.bool, device=DEVICE).tril() | (torch.arange(6, device=DEVICE) < 3)
    assert_near(attend(LAYER, *tensors, mask)[0], formula(tensors, mask=visible[None, None]))


@pytest.mark.parametrize(
    ("layer", "keywords", "meaning"),
    [
        (SimpleNamespace(), {}, {"causal": True}),
        (SimpleNamespace(is_causal=False), {"is_causal": None}, {}),
        (LAYER, {"is_causal": False, "scaling": 0.5}, {"scale": 0.5}),
        (LAYER, {"sliding_window": 3}, {"causal": True, "window": (2, 0)}),
        (LAYER, {"sliding_window": 3, "is_causal": False}, {"window": (2, 2)}),
        (LAYER, {"sliding_window": (1, 2), "is_causal": False}, {"window": (1, 2)}),
        (LAYER, {"sliding_window": (-1, 1), "is_causal": False}, {"window": (None, 1)}),
        (LAYER, {"use_cache": True, "num_items_in_batch": 3, "output_attentions": False}, {"causal": True}),
    ],
)
def test_keywords_without_a_mask(layer, keywords, meaning):
    q, k, v = tensors = qkv(queries=4)
    out, weights = attend(layer, query=q, key=k, value=v, attention_mask=None, **keywords)
    assert weights is None
    assert out.is_contiguous()
    assert_near(out, formula(tensors, **meaning))


def test_selected_keys():
    tensors, indices = qkv(), torch.randint(-1, 6, (2, 6, 3), device=DEVICE)
    visible = (indices[..., None] == torch.arange(6, device=DEVICE)).any(2)[:, None]
    got = attend(LAYER, *tensors, within_a_forward(2, 6, 6, device=DEVICE), indices=indices)[0]
    assert_near(got, formula(tensors, mask=visible, causal=True))


def test_a_sink_for_each_token():
    q, k, v, sinks = leaves = [x.requires_grad_() for x in (*qkv(), torch.randn(2, 2, 6, 1, device=DEVICE))]
    got = attend(LAYER, q, k, v, None, is_causal=False, sinks=sinks)[0]
    expected = (torch.cat([q @ k.mT / 4, sinks], -1).softmax(-1)[..., :-1] @ v).transpose(1, 2)
    for a, b in zip(*((out, *torch.autograd.grad(out.square().sum(), leaves)) for out in (got, expected))):
        assert_near(a, b)


def test_offsets_for_cross_attention():
    tensors, cu_q, cu_k = qkv(1, 5, 9), torch.tensor([0, 2, 5]), torch.tensor([0, 6, 9])
    got = attend(LAYER, *tensors, None, is_causal=False, cu_seq_lens_q=cu_q, cu_seq_lens_k=cu_k)[0]
    visible = (torch.arange(5)[:, None] < 2) == (torch.arange(9) < 6)
    assert_near(got, formula(tensors, mask=visible[None, None].to(DEVICE)))


def test_position_ids_of_an_image_do_not_mark_documents():
    tensors = qkv()
    assert_near(attend(LAYER, *tensors, None, is_causal=False, position_ids=positions(3, 3))[0], formula(tensors))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"block_indices": torch.zeros(1)}, "cannot honour block_indices"),
        ({"head_mask": torch.ones(2)}, "cannot honour head_mask"),
        ({"indices": torch.zeros(2, 2, 6, 1)}, "indices must be"),
        ({"packing": [3, 3]}, "must be an anyattn.Packing"),
        ({"packing": aa.Packing.from_lengths([3, 3, 3])}, "must end at the last token"),
        ({"cu_seq_lens_q": [0, 12]}, "given together"),
        ({"cu_seq_lens_q": [0, 5, 13], "cu_seq_lens_k": [0, 5, 13]}, "must end at the last token"),
        ({"attention_mask": torch.ones(2, 6, dtype=torch.bool)}, "must be bool or additive"),
        ({"attention_mask": torch.ones(2, 1, 6, 6, dtype=torch.long)}, "must be bool or additive"),
        ({"packing": aa.Packing.from_groups([4], [[4, 4]]), "position_bias": torch.zeros(6, 6)}, "cannot be combined"),
        ({"packing": aa.Packing.from_groups([4], [[4, 4]]), "position_ids": positions(6)}, "must follow packing"),
    ],
)
def test_what_a_layer_cannot_honour_is_an_error(keywords, message):
    if "position_ids" in keywords:  # a GPU would check them by an assertion, which ends the process
        keywords = {**keywords, "position_ids": keywords["position_ids"].cpu()}
    with pytest.raises((ValueError, TypeError), match=message):
        attend(LAYER, *qkv(), **keywords)


def causal_lm(name, **sizes):
    config = transformers.AutoConfig.for_model(name, **DECODER | sizes)
    return pair_of(transformers.AutoModelForCausalLM, config)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: pair("llama")[1], 'needs attn_implementation="anyattn"'),
        (lambda: pair("t5")[0], "both the encoder's and the decoder's"),
        (lambda: pair("bert")[0], "needs position_ids"),
        (lambda: transformers.AutoModel.from_config(causal_lm("bloom")[0].config), "takes no position_ids"),
        (lambda: causal_lm("lfm2", layer_types=["conv", "full_attention"])[0], "outside plain attention"),
    ],
)
def test_a_packing_that_would_have_no_effect_is_an_error(model, message):
    with pytest.raises(ValueError, match=message):
        model()(tokens(1, 6), packing=aa.Packing.from_lengths([2, 4]))


def test_forward_checks_a_packing_as_a_call_does():
    """peft calls `forward`."""
    with pytest.raises(ValueError, match="needs position_ids"):
        pair("bert")[0].bert.forward(tokens(1, 6), packing=aa.Packing.from_lengths([2, 4]))
    (ours, eager), ids = pair("gpt2"), tokens(1, 6)
    states = ours.transformer.forward(ids, packing=aa.Packing.from_lengths([2, 4]))[0]
    assert_near(ours.lm_head(states), separately(eager, ids, [2, 4]))


@needs_version_5
def test_a_model_that_drops_keywords_takes_a_packing_unless_it_shares_prefixes():
    (ours, eager), ids = causal_lm("stablelm"), tokens(1, 6)
    assert_near(ours(ids, packing=aa.Packing.from_lengths([2, 4])).logits, separately(eager, ids, [2, 4]))
    with pytest.raises(ValueError, match="does not hand packing on"):
        ours(ids, packing=aa.Packing.from_groups([2], [[2, 2]]))


@pytest.mark.parametrize("marks", ["ids", "offsets"])
def test_documents_are_refused_where_tokens_mix_outside_attention(marks):
    (ours, eager), ids, cu = pair("lfm2"), tokens(1, 6), torch.tensor([0, 2, 6], device=DEVICE)
    inputs = {"position_ids": positions(2, 4)} if marks == "ids" else {"cu_seq_lens_q": cu, "cu_seq_lens_k": cu}
    with pytest.raises(ValueError, match="outside plain attention"):
        ours(ids, **inputs)
    assert_near(ours(ids, position_ids=positions(6)).logits, eager(ids).logits)


@pytest.mark.parametrize(("name", "message"), [("mamba", "outside plain attention"), ("llama", "does not hand")])
def test_documents_beside_a_padding_mask_are_refused_by_a_model_that_asks_for_no_mask(name, message, monkeypatch):
    (ours, eager), ids, mask = pair(name), tokens(1, 6), rows("111111")
    own = torch.full((1, 1, 6, 6), -1e9, device=DEVICE).triu(1)
    monkeypatch.setattr("transformers.models.llama.modeling_llama.create_causal_mask", lambda **_: own)
    with pytest.raises(ValueError, match=message):
        ours(ids, attention_mask=mask, position_ids=positions(2, 4))
    assert_near(
        ours(ids, attention_mask=mask, position_ids=positions(6)).logits, eager(ids, attention_mask=mask).logits
    )


def test_an_outer_model_that_drops_keywords():
    class Outer(transformers.LlamaForCausalLM):
        extra = 0

        def forward(self, input_ids, **dropped):
            return self.lm_head(self.model(torch.nn.functional.pad(input_ids, (self.extra, 0)))[0])

    (ours, eager), ids, packing = pair("llama"), tokens(1, 6), aa.Packing.from_lengths([2, 4])
    ours.__class__ = Outer
    assert_near(ours(ids, packing=packing), separately(eager, ids, [2, 4]))
    ours.extra = 1
    with pytest.raises(ValueError, match="would see each other"):
        ours(ids, packing=packing)


def test_offsets_that_are_rewritten_unseen_count():
    (ours, eager), ids, cu = pair("llama"), tokens(1, 6), torch.tensor([0, 2, 6], device=DEVICE)
    for first in (2, 5):
        cu.data[1] = first
        assert_near(ours(ids, cu_seq_lens_q=cu, cu_seq_lens_k=cu).logits, separately(eager, ids, [first, 6 - first]))


def test_a_row_may_end_in_padding_after_its_packing():
    (ours, eager), ids, mask = pair("llama"), tokens(1, 12), rows("111111111100")
    got = ours(ids, mask, packing=aa.Packing.from_lengths([4, 6])).logits
    assert_near(got[:, :10], separately(eager, ids[:, :10], [4, 6]))
    groups = aa.Packing.from_groups([4], [[3, 3]])
    assert_near(ours(ids, mask, packing=groups).logits[:, :10], ours(ids[:, :10], packing=groups).logits)
    if DEVICE.type == "cpu":  # a GPU checks it by an assertion, which would end the process
        with pytest.raises(ValueError, match="must not hide a token"):
            ours(ids, mask.flip(1), packing=groups)


def test_a_packing_cannot_continue_a_cache():
    ours, _ = pair("llama")
    past = transformers.DynamicCache(config=ours.config)
    ours(tokens(1, 3), None, None, past)
    with pytest.raises(ValueError, match="no cached tokens"):
        ours(tokens(1, 6), None, None, past, packing=aa.Packing.from_lengths([2, 4]))


@pytest.mark.parametrize("name", ["persimmon", "doge"], ids=["drops position ids", "edits the mask"])
def test_documents_stay_apart_in_awkward_models(name):
    (ours, eager), ids = causal_lm(name), tokens(1, 9)
    if OLD and name == "persimmon":  # it makes its own mask there
        with pytest.raises(ValueError, match="would see each other"):
            ours(ids, position_ids=positions(4, 5))
        return
    assert_same(ours, ours(ids, position_ids=positions(4, 5)).logits, eager, separately(eager, ids, [4, 5]))


def test_a_causal_text_encoder_keeps_its_states_at_the_padding():
    config = transformers.CLIPTextConfig(vocab_size=VOCAB, hidden_size=32, num_attention_heads=2, num_hidden_layers=1)
    (ours, eager), ids, mask = pair_of(transformers.AutoModel, config), tokens(2, 6), rows("111000", "111111")
    assert_near(ours(ids, mask).last_hidden_state, eager(ids, mask).last_hidden_state)


@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_nothing_as_large_as_a_square_mask_is_made(kind):
    ours, _ = pair("gemma2")
    inputs = (
        {"attention_mask": rows("0" * 12 + "1" * 500)} if kind == "padded" else {"position_ids": positions(12, 500)}
    )
    with Largest() as largest, torch.no_grad():
        ours(tokens(1, 512), use_cache=False, **inputs)
    assert 512 * VOCAB <= largest.size < 500 * 500


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "padded", "ids", "offsets", "packing"])
def test_a_forward_syncs_at_most_once(kind):
    ours, ids, cu = pair("gemma2")[0], tokens(1, 9), torch.tensor([0, 4, 9], device=DEVICE)
    inputs = {
        "plain": {},
        "padded": {"attention_mask": rows("001111111")},
        "ids": {"position_ids": positions(4, 5)},
        "offsets": {"position_ids": positions(4, 5), "cu_seq_lens_q": cu, "cu_seq_lens_k": cu.clone()},
        "packing": {"packing": aa.Packing.from_lengths([4, 5])},
    }[kind]
    ours(ids, **inputs)
    assert len(syncs(lambda: ours(ids, **inputs))) == (kind in ("ids", "offsets"))
