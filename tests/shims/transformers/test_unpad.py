"""`unpad_model` gives eager's results, on the real tokens alone."""

import copy
import pickle
import random
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import anyattn as aa
from anyattn.shims.transformers import unpad_model
from anyattn.shims.transformers.unpadding import head
from tests.harness import DEVICE
from tests.shims.transformers.models import (
    DECODERS,
    ENCODERS,
    NO_DROPOUT,
    OLD,
    PADDINGS,
    RELEASE,
    VOCAB,
    Largest,
    assert_near,
    assert_same,
    batch,
    gemma3,
    last_layer,
    llava,
    pair,
    qwen_vl,
    rows,
    separately,
    syncs,
    tokens,
    tokens_seen,
    transformers,
    unpadded,
)


def assert_step(ours, eager, inputs, real=None):
    """The real tokens' logits, the loss and its gradients."""
    got, expected = ours(**inputs), eager(**inputs)
    real = inputs["attention_mask"].bool() if real is None else real
    assert type(got.logits) is torch.Tensor
    assert_near(got.logits[real], expected.logits[real])
    assert_same(ours, got.loss, eager, expected.loss)
    return got, expected


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS, "mixtral"])
def test_layers_and_head_see_only_real_tokens(name, padding):
    (ours, eager, handle), inputs = unpadded(name), batch(padding)
    if OLD and name in ENCODERS:
        assert not handle.unpadded
        return assert_step(ours, eager, inputs) and None
    assert len(handle.unpadded) == 2, handle
    seen = tokens_seen(last_layer(ours, handle)), tokens_seen(ours.get_output_embeddings())
    assert_step(ours, eager, inputs)
    assert seen == ([int(inputs["attention_mask"].sum())],) * 2


@pytest.mark.parametrize("name", ["llama", "mistral", "llama4_text"])
def test_random_masks(name):
    (ours, eager, _), draw = unpadded(name), random.Random(0)
    for _ in range(12):
        mask = (torch.rand(draw.randint(1, 4), draw.randint(1, 12)) < draw.choice([0.3, 0.8, 1])).to(DEVICE)
        mask[0, 0], ids = True, tokens(*mask.shape)
        with torch.no_grad():
            assert_near(ours(ids, mask).logits[mask], eager(ids, mask).logits[mask])


@pytest.mark.parametrize("padding", ["right", "left"])
def test_padding_that_is_taken_to_round_the_total_changes_nothing(padding, monkeypatch):
    (ours, eager, handle), inputs = unpadded("gemma2"), batch(padding)
    monkeypatch.setattr("anyattn.shims.transformers.unpadding.batch._rounded", lambda real, size, device: real + 5)
    seen = tokens_seen(last_layer(ours, handle))
    assert_step(ours, eager, inputs)
    assert seen == [inputs["attention_mask"].sum() + 5]


def test_it_steps_aside_with_the_same_kind_of_call(calls):
    (ours, eager, handle), inputs = unpadded("llama"), {"input_ids": tokens(2, 40), "labels": tokens(2, 40)}
    inputs["attention_mask"], inputs["labels"][0, -1] = rows("1" * 39 + "0", "1" * 40), -100
    inputs["labels"][0, -2] = -100
    seen = tokens_seen(last_layer(ours, handle))
    assert_step(ours, eager, inputs)
    assert seen == [80]
    assert all(call["packing"] for call in calls)


def test_documents_within_padded_rows():
    (ours, eager, handle), ids, mask = unpadded("mistral"), tokens(2, 8), rows("11111111", "11111000")
    places = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 0, 1, 2, 0, 0, 0]], device=DEVICE)
    seen, keep = tokens_seen(last_layer(ours, handle)), mask.bool()
    got = ours(ids, mask, position_ids=places).logits[keep]
    assert_same(ours, got, eager, separately(eager, ids[keep], [3, 5, 2, 3]))
    assert seen == [13]


@pytest.mark.skipif(OLD, reason="in transformers 4, these models make their own masks")
@pytest.mark.parametrize("name", ["t5", "bart"])
def test_encoder_decoder(name):
    sizes = {"encoder_layers": 2, "decoder_layers": 2} if name == "bart" else {}
    (ours, eager, handle), inputs, target = unpadded(name, **sizes), batch(), batch()
    inputs |= {"labels": target["labels"].flip(0), "decoder_attention_mask": target["attention_mask"].flip(0)}
    seen = [tokens_seen(ours.get_submodule(name)) for name in handle.unpadded]
    assert_step(ours.train(), eager.train(), inputs, inputs["decoder_attention_mask"].bool())
    assert seen == [[20]] * (4 if name == "bart" else 2), handle  # T5's first layers make the bias from their length
    del inputs["decoder_attention_mask"]
    assert_step(ours, eager, inputs, ...)


@pytest.mark.parametrize("build", [gemma3, llava, qwen_vl])
def test_the_text_of_a_vision_language_model(build, calls):
    (ours, eager), inputs = build()
    handle, mask = unpad_model(ours), rows("1111111110", "1111111100")
    seen = tokens_seen(last_layer(ours, handle))
    assert_step(
        ours, eager, inputs | {"attention_mask": mask, "labels": inputs["input_ids"].masked_fill(mask == 0, -100)}
    )
    assert seen == [17]
    assert OLD or [call["q"][0] for call in calls[-2:]] == [17, 17]  # image spans are packed too


def test_auxiliary_loss_hidden_states_and_item_count():
    (ours, eager, _), inputs = unpadded("mixtral"), batch()
    inputs |= {"output_router_logits": True, "output_hidden_states": True, "num_items_in_batch": torch.tensor(41)}
    (got, expected), keep = assert_step(ours.train(), eager.train(), inputs), inputs["attention_mask"].bool()
    assert_near(got.aux_loss, expected.aux_loss)
    for a, b in zip(got.router_logits, expected.router_logits, strict=True):
        assert_near(a[keep.flatten()], b[keep.flatten()])
    for a, b in zip(got.hidden_states, expected.hidden_states, strict=True):
        assert_near(a[keep], b[keep])
    gradients = [torch.autograd.grad(out.loss, out.hidden_states[1])[0] for out in (ours(**inputs), eager(**inputs))]
    assert_near(*gradients)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("cohere", {}),
        ("bert", {}),
        ("bart", {}),
        ("bloom", {}),
    ],
)
def test_the_loss_in_chunks(name, changes, monkeypatch):
    monkeypatch.setitem(head.CHUNK_ELEMENTS, DEVICE.type, 0)
    if name in ("gemma2", "bert"):
        monkeypatch.setattr(head, "_TORCH_LOSS", ())  # as on an accelerator
    sizes = {"vocab_size": 4096, "max_position_embeddings": 128}
    (ours, eager, _), mask = unpadded(name, logits=False, **changes | sizes), rows(*["1" * 100 + "0" * 20] * 5)
    ids = tokens(*mask.shape)
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask.cumsum(1) % 5 == 0, -100)}
    with Largest() as largest:
        got = ours.train()(**inputs)
    assert got.logits is None
    assert 4096 < largest.size < 140 * 4096
    assert_same(ours, got.loss, eager, eager.train()(**inputs).loss)
    assert ours.eval()(**inputs).logits.shape == (5, 120, 4096)


def alike(padding):
    """Two prompts with two responses each, one of them twice."""
    texts = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 8, 12], [20, 21, 22, 23], [20, 21, 24, 25, 26, 27], [20, 21, 22, 23]]
    starts = {"right": [0] * 5, "left": [3, 3, 1, 1, 1], "ragged": [3, 5, 6, 4, 6]}[padding]
    ids = torch.tensor([[0] * start + text + [0] * (10 - start - len(text)) for start, text in zip(starts, texts)])
    mask = (ids != 0).long().to(DEVICE)
    return {
        "input_ids": ids.to(DEVICE),
        "attention_mask": mask,
        "labels": ids.to(DEVICE).masked_fill(mask.cumsum(1) * mask < 2, -100),
    }


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.parametrize("name", ["gemma2", "mixtral", *["gpt2"] * (not OLD)])
@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_shared_prefixes_are_computed_once(name, padding, logits):
    (ours, eager), inputs = pair(name, **NO_DROPOUT), alike(padding)
    handle = unpad_model(ours.train(), logits=logits, share_prefixes=True)
    if name == "mixtral":
        inputs["output_router_logits"] = True
    else:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    seen = tokens_seen(last_layer(ours, handle))
    if logits:
        assert_step(ours, eager, inputs)
    else:
        assert_same(ours, ours(**inputs).loss, eager, eager(**inputs).loss)
    assert set(seen) == {16}


@pytest.mark.parametrize(
    ("case", "count"), [("columns", 22), ("positions", 16), ("token types", 20), ("embeddings", 26), ("encoder", 26)]
)
@pytest.mark.skipif(OLD, reason="in transformers 4, GPT-2 and BERT drop keywords")
def test_tokens_are_shared_only_where_all_that_decides_them_is_equal(case, count):
    ours, eager = pair("bert" if case == "encoder" else "gpt2")
    handle, inputs = unpad_model(ours, share_prefixes=True), alike("ragged" if count in (16, 22) else "right")
    keep = inputs["attention_mask"].bool()
    if case == "positions":
        inputs["position_ids"] = (keep.cumsum(1) - 1).clamp(min=0)
    elif case == "token types":
        inputs["token_type_ids"] = rows(*["0" * 10, "1" * 10, *["0" * 10] * 3])
    elif case == "embeddings":
        inputs["inputs_embeds"] = torch.randn(*inputs.pop("input_ids").shape, 32, device=DEVICE)
    seen = tokens_seen(last_layer(ours, handle))
    assert_same(ours, ours(**inputs).logits[keep], eager, eager(**inputs).logits[keep])
    assert seen == [count]


def test_random_trees_with_gaps_and_windows():
    (ours, eager), draw = pair("gemma2"), torch.Generator().manual_seed(0)
    unpad_model(ours, share_prefixes=True)
    for trial in range(10):
        ids = torch.randint(5, 7, (6, 9), generator=draw).to(DEVICE)
        keep = (torch.rand(6, 9, generator=draw) < (0.8, 2)[trial % 2]).to(DEVICE)
        places = (keep.cumsum(1) - 1).clamp(min=0) if trial % 4 else None
        with torch.no_grad():
            assert_near(ours(ids, keep, places).logits[keep], eager(ids, keep, places).logits[keep])


def test_a_step_that_the_host_bounds_runs_padded(monkeypatch):
    """It changes over only for a large gain, since that compiles other kernels."""
    shares = iter([0.5, 1.5, 2.5, 0.5, 1.5])
    monkeypatch.setattr("anyattn.shims.transformers.unpadding.state.device_share", lambda *_: next(shares))
    (ours, eager, handle), inputs = unpadded("llama"), batch()
    seen = tokens_seen(last_layer(ours, handle))
    for _ in range(5):
        assert_step(ours, eager, inputs)
        assert (seen[-1] == 30) == ("the host bounds" in (handle.last_call or ""))
    assert seen == [30, 30, 20, 30, 20]


@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.parametrize(
    "name, by_torch", [("bert", True), ("llama", True), ("bart", True), ("gemma2", False), ("t5", False)]
)
def test_a_step_that_the_host_bounds_attends_through_sdpa_if_it_can(monkeypatch, name, by_torch, padding):
    monkeypatch.setattr("anyattn.shims.transformers.unpadding.state.device_share", lambda *_: 0.5)
    monkeypatch.setattr("anyattn.shims.transformers.layer.sdpa", spy := mock.Mock(wraps=aa.sdpa))
    ours, eager, _ = unpadded(name)
    assert_step(ours, eager, batch(padding))
    assert spy.called == (name == "llama" if OLD else by_torch)  # the others make their own masks in transformers 4


def test_a_loss_that_reads_the_logits_in_its_own_way():
    def loss(logits, labels, vocab_size, **_):
        logits[..., 0] = 0
        return ((-logits).logsumexp(-1) - logits[..., 5] + (logits == 0).sum(-1))[labels != -100].square().mean()

    for logits in (True, False):
        (ours, eager, _), inputs = unpadded("llama", logits=logits), batch()
        ours.loss_function = eager.loss_function = loss
        assert_same(ours, ours.train()(**inputs).loss, eager, eager(**inputs).loss)


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.parametrize("name", ["mistral", "bert"])
def test_labels_on_the_padding(name, padding, logits):
    (ours, eager, handle), inputs = unpadded(name, logits=logits), batch(padding)
    inputs["labels"] = inputs["input_ids"]
    assert_same(ours, ours.train()(**inputs).loss, eager, eager(**inputs).loss)
    assert "a label is on the padding" in handle.last_call


@pytest.mark.parametrize("padding", ["right", "left", "other ids"])
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_classifier_that_may_read_the_padding(name, padding):
    ours, eager, handle = unpadded(name, "SequenceClassification")
    inputs = batch("left" if padding == "left" else "right") | {"labels": torch.tensor([0, 1, 1], device=DEVICE)}
    if padding == "other ids":
        inputs["input_ids"] = tokens(3, 10)
    assert_step(ours, eager, inputs, ...)
    assert OLD or (handle.last_call is not None) == ((name, padding) in [("bert", "left"), ("llama", "other ids")])


@pytest.mark.skipif(OLD, reason="in transformers 4, BERT takes no such keyword")
def test_shifted_labels_that_the_model_ignores_choose_no_rows():
    (ours, eager, _), inputs = unpadded("bert", logits=False), batch()
    inputs["shift_labels"] = inputs["labels"].roll(-1, 1)
    assert_same(ours, ours.train()(**inputs).loss, eager, eager(**inputs).loss)


def test_a_loss_over_every_position():
    (ours, eager, _), inputs, places = (
        unpadded("bert", "QuestionAnswering"),
        batch(),
        torch.tensor([0, 1, 2], device=DEVICE),
    )
    inputs |= {"start_positions": places, "end_positions": places}
    del inputs["labels"]
    assert_same(ours, ours(**inputs).loss, eager, eager(**inputs).loss)


class Before(nn.Module):
    """A layer's MLP, with something done to its input, as remote code might."""

    def __init__(self, mlp, change):
        super().__init__()
        self.mlp, self.change, self.zero = mlp, change, nn.Parameter(torch.zeros(64, device=DEVICE))

    def forward(self, x):
        return self.mlp(self.change(self, x))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda self, x: x + x.roll(1, 1), "mixes tokens"),
        (lambda self, x: x + self.zero[0] * x.roll(-1, 1), "mixes tokens"),
        (lambda self, x: x + x[:, :1] if self.training else x, "mixes tokens"),
        (lambda self, x: x + self.zero[: x.shape[1], None], "place in the row"),
        (
            lambda self, x: x * (1 + (torch.arange(x.shape[1], device=DEVICE) // 8192).float())[:, None],
            "place in the row",
        ),
        (lambda self, x: x * ((x[..., :1] > 0).cumsum(1) < 64), "cumsum along the tokens"),
        (lambda self, x: vars(self).update(auxiliary_loss=x.mean()) or x, "mean over the tokens"),
        (lambda self, x: x * x.shape[1] ** 0.5, "batch's shape"),
    ],
)
def test_a_layer_that_is_not_safe_keeps_its_padding(change, reason):
    (ours, eager, handle), inputs = unpadded("llama"), batch()
    for model in (ours, eager):
        model.model.layers[0].mlp = Before(model.model.layers[0].mlp, change)
    assert_step(ours.train(), eager.train(), inputs)
    assert handle.unpadded == ["model.layers.1"]
    assert reason in handle.padded["model.layers.0"]
    assert reason in str(handle)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("order", [["conv", "full_attention"], ["full_attention", "conv"]], ids=lambda x: x[0])
def test_a_convolution_beside_attention(order, padding):
    ours, eager, handle = unpadded("lfm2", layer_types=order)
    assert_step(ours, eager, batch(padding))
    assert handle.unpadded == [f"model.layers.{order.index('full_attention')}"]


def test_a_hook_on_a_layer_sees_the_padded_shape():
    (ours, eager, handle), inputs, states = unpadded("llama"), batch(), []
    for model in (ours, eager):
        model.model.layers[0].register_forward_hook(lambda *seen: states.append(seen[2][:, 2]))
    assert_step(ours, eager, inputs)
    assert_near(*states)
    assert handle.unpadded == ["model.layers.1"]


def add_first_token(module, args, out):
    return out + out[:, :1]


def add_in_place(module, args, out):
    out[:, 2] += 1


def need_three_rows(module, args, out):
    return out + torch.ones(3, 10, 1, device=DEVICE)


@pytest.mark.parametrize("hook", [add_first_token, add_in_place, need_three_rows])
def test_a_later_hook_that_changes_a_tensor_keeps_its_layer_padded(hook):
    (ours, eager, handle), inputs = unpadded("llama"), batch()
    hooks = [model.model.layers[0].mlp.register_forward_hook(hook) for model in (ours, eager)]
    seen = tokens_seen(ours.model.layers[1])
    got, expected = assert_step(ours, eager, inputs)
    caches = [getattr(out, "cache", None) or out.past_key_values for out in (got, expected)]
    assert caches[0].layers[0].keys.shape == caches[1].layers[0].keys.shape
    assert (seen, handle.unpadded) == ([20], ["model.layers.1"])
    hooks[0].remove()
    assert len(handle.unpadded) == 2


@pytest.mark.parametrize("owner", ["instance", "class"])
def test_a_forward_that_is_replaced_later_is_examined(owner, monkeypatch):
    (ours, eager, _), inputs = unpadded("llama"), batch()
    ours(**inputs)
    if owner == "class":
        monkeypatch.setattr(type(ours.model.layers[0].mlp), "forward", lambda self, x: x.cumsum(1))
    else:
        ours.model.layers[0].mlp.forward = eager.model.layers[0].mlp.forward = lambda x: x.cumsum(1)
    assert_step(ours, eager, inputs)


def test_a_layer_that_reads_the_padding_only_in_training():
    (ours, eager, handle), inputs = unpadded("llama"), batch()
    for model in (ours, eager):
        model.model.layers[1].mlp = Before(model.model.layers[1].mlp, lambda self, x: x + self.training * x.roll(1, 1))
    assert_step(ours.train(), eager.train(), inputs)
    assert "reads its states at the padding" in handle.last_call


@pytest.mark.parametrize("place", ["embed_tokens", "layers.0.mlp", "layers.1", "norm"])
@pytest.mark.parametrize("inference", [False, True])
def test_a_hook_that_sets_rows_apart_ends_the_sharing(place, inference):
    (ours, eager), inputs = pair("llama", num_hidden_layers=3), alike("right")
    handle, noise = unpad_model(ours, share_prefixes=True), torch.randn(5, 10, 32, device=DEVICE)
    for model in (ours, eager):
        model.model.get_submodule(place).register_forward_hook(lambda module, args, out: out.add_(noise))
    seen, keep = tokens_seen(last_layer(ours, handle)), inputs["attention_mask"].bool()
    with torch.inference_mode(inference):
        assert_near(ours(**inputs).logits[keep], eager(**inputs).logits[keep])
    assert seen == [16 if place == "norm" else 26]


def test_recorded_states_are_padded_on_both_sides_of_such_a_hook():
    (ours, eager), inputs = pair("mixtral", num_hidden_layers=3), alike("right")
    inputs |= {"output_router_logits": True, "output_hidden_states": True}
    noise, keep = torch.randn(5, 10, 32, device=DEVICE), inputs["attention_mask"].bool()
    for model in (ours, eager):
        model.model.layers[1].register_forward_hook(lambda module, args, out: out + noise)
    unpad_model(ours, share_prefixes=True)
    got, expected = assert_step(ours, eager, inputs)
    assert_near(*(torch.stack(out.hidden_states)[:, keep] for out in (got, expected)))


@pytest.mark.skipif(RELEASE <= (5, 17), reason="Gemma 3n's layers then stay padded")
def test_states_with_a_leading_axis_are_shared_beside_a_hook_that_only_looks():
    (ours, eager), inputs = pair("gemma3n_text"), alike("right")
    seen = tokens_seen(last_layer(ours, unpad_model(ours, share_prefixes=True)).self_attn)
    ours.enable_input_require_grads()  # as checkpointing does
    assert_step(ours, eager, inputs)
    assert seen == [16]


def test_a_layer_that_counts_columns_shares_only_within_one():
    """Llama 4's temperature, which otherwise begins at column 8,192."""
    layers = {"layer_types": ["full_attention"] * 2, "no_rope_layers": [0, 1], "floor_scale": 2, "attn_scale": 1.0}
    chunk = 16 if RELEASE <= (5, 17) else None  # those releases make a chunked mask that no layer uses
    (ours, eager), inputs = pair("llama4_text", **layers, attention_chunk_size=chunk), alike("ragged")
    unpad_model(ours, share_prefixes=True)
    assert_step(ours, eager, inputs | {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)})


def test_a_configuration_that_asks_for_router_logits():
    ours, eager, handle = unpadded("mixtral", output_router_logits=True, output_hidden_states=True)
    got, expected = assert_step(ours, eager, batch())
    assert_near(got.aux_loss, expected.aux_loss)
    assert (len(handle.unpadded), handle.last_call) == (2, None)


@pytest.mark.skipif(OLD, reason="in transformers 4, these models make their own masks")
@pytest.mark.parametrize(("name", "kind"), [("bart", "SequenceClassification"), ("bert", "MultipleChoice")])
def test_heads_that_take_other_input(name, kind):
    (ours, eager, handle), inputs = unpadded(name, kind), batch()
    if name == "bart":
        inputs["input_ids"][:, 2], inputs["labels"] = 2, torch.tensor([0, 1, 1], device=DEVICE)
    else:
        inputs = {name: x[None] for name, x in inputs.items()} | {"labels": torch.tensor([1], device=DEVICE)}
    seen = tokens_seen(ours.get_submodule(handle.unpadded[0]))
    assert_step(ours, eager, inputs, ...)
    assert seen == [20]


def test_attention_weights():
    (ours, eager, _), inputs = unpadded("gemma2"), batch() | {"output_attentions": True}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # transformers 4 expects none
        got, expected = assert_step(ours, eager, inputs)
    keep = inputs["attention_mask"].bool()
    for a, b in zip(got.attentions, expected.attentions, strict=True):
        assert_near(a.transpose(1, 2)[keep], b.transpose(1, 2)[keep])


def test_what_the_model_does_between_its_layers_counts():
    (ours, eager, _), inputs, shift = unpadded("llama"), batch(), torch.randn(5, 10, 32, device=DEVICE)

    def forward(self, input_ids, attention_mask, **_):
        states, places = self.embed_tokens(input_ids), torch.arange(input_ids.shape[1], device=DEVICE)[None]
        mask = transformers.masking_utils.create_causal_mask(
            self.config, states, attention_mask, *[places[0]] * OLD, None
        )
        rotary = self.rotary_emb(states, places)
        for layer in self.layers:
            states = layer(states, attention_mask=mask, position_embeddings=rotary).add_(
                shift[: len(states), : states.shape[1]]
            )
        return transformers.modeling_outputs.BaseModelOutputWithPast(states)

    for model in (ours, eager):
        model.model.__class__ = type("LlamaModel", (transformers.LlamaModel,), {"forward": forward})
    seen = tokens_seen(ours.model.layers[1])
    assert_step(ours, eager, inputs)
    assert seen[-1] == 20


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gemma2", "gpt2", "t5"])
@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_checkpointing_with_two_batches_in_flight(name, reentrant):
    (ours, eager, _), batches = unpadded(name), [batch(), batch("left" if name != "t5" else "right")]
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    got, expected = (sum(model(**inputs).loss for inputs in batches) for model in (ours, eager))
    assert_same(ours, got, eager, expected)


@pytest.mark.parametrize("name", ["gemma2", "gpt2"])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_generate_and_a_default_cache(name):
    (ours, eager, handle), inputs = unpadded(name), batch("left")
    del inputs["labels"]
    seen = tokens_seen(last_layer(ours, handle))
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert_near(*(torch.stack(model.generate(**inputs, **options).logits) for model in (ours, eager)))
    assert seen == [19, 3, 3]
    following = {
        "input_ids": tokens(3, 1),
        "attention_mask": nn.functional.pad(inputs["attention_mask"], (0, 1), value=1),
    }
    assert_near(*(m(**following, past_key_values=m(**inputs).past_key_values).logits for m in (ours, eager)))


def test_copies_saving_and_undo(tmp_path):
    (ours, eager), inputs = pair("llama", first="sdpa"), batch()
    before = repr(ours), {type(x) for x in ours.modules()}
    with unpad_model(ours), unpad_model(ours, logits=False):
        assert repr(ours) == before[0]
        assert ours.state_dict().keys() == eager.state_dict().keys()
        assert ours.train()(**inputs).logits is None
        copies = copy.deepcopy(ours).eval(), pickle.loads(pickle.dumps(ours)).eval()
        ours.save_pretrained(tmp_path)
    assert (ours.config._attn_implementation, {type(x) for x in ours.modules()}) == ("sdpa", before[1])
    assert b"anyattn" not in pickle.dumps(ours)
    assert "anyattn" not in (tmp_path / "config.json").read_text()
    for model, count in ((ours, 30), (copies[0], 20), (copies[1], 20)):
        seen = tokens_seen(model.model.layers[1]), tokens_seen(model.lm_head)
        assert_step(model, eager, inputs)
        assert seen == ([count], [count])


def test_a_head_that_is_replaced_afterwards():
    (ours, eager, _), inputs = unpadded("llama"), batch()
    for model in (ours, eager):
        model.lm_head = nn.Linear(32, VOCAB, device=DEVICE)
    eager.load_state_dict(ours.state_dict())
    ours(**inputs)
    seen = tokens_seen(ours.lm_head)
    assert_step(ours, eager, inputs)
    assert seen == [20]


def test_an_inner_model_called_by_itself():
    (ours, eager, _), inputs = unpadded("llama"), batch()
    ids, keep, seen = inputs["input_ids"], inputs["attention_mask"].bool(), tokens_seen(ours.model.layers[0])
    assert_same(ours, ours.model(ids, keep)[0][keep], eager, eager.model(ids, keep)[0][keep])
    assert seen[-1] == 20


@pytest.mark.parametrize("logits", [True, False])
def test_peft(logits):
    peft = pytest.importorskip("peft")
    (ours, eager, _), inputs = unpadded("llama", logits=logits), batch()
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ours, eager = (peft.get_peft_model(model, copy.deepcopy(config)).train() for model in (ours, eager))
    ours.load_state_dict(eager.state_dict())
    seen = tokens_seen(ours.base_model.model.model.layers[0])
    assert_same(ours, ours(**inputs).loss, eager, eager(**inputs).loss)
    assert seen[-1] == 20


def test_examining_a_model_leaves_no_trace():
    """Under autocast, weights that are cast without gradients would be reused by the real call."""
    (ours, eager, _), inputs = unpadded("llama"), batch()
    ours.extra = nn.Identity()  # so that the next call examines it again
    state = torch.get_rng_state()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got, expected = ours.train()(**inputs).loss, eager(**inputs).loss
    assert torch.equal(state, torch.get_rng_state())
    assert all(module.training for module in ours.modules())
    assert_same(ours, got, eager, expected, tolerance=2e-2)


def test_models_with_nothing_to_skip_and_bad_arguments():
    config = transformers.ViTConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=16)
    ours = transformers.ViTForImageClassification(config).to(DEVICE).eval()
    eager, pixels = copy.deepcopy(ours), torch.randn(2, 3, 16, 16, device=DEVICE)
    assert not unpad_model(nn.Sequential(ours)).unpadded
    assert_near(ours(pixels).logits, eager(pixels).logits)
    with pytest.raises(TypeError, match="PreTrainedModel"):
        unpad_model(nn.Linear(2, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("name", ["gemma2", "bert"])
def test_a_step_syncs_once(name, logits):
    (ours, _, _), inputs = unpadded(name, logits=logits), batch()
    ours.train()(**inputs).loss.backward()
    assert len(syncs(lambda: ours(**inputs).loss.backward())) == 1
