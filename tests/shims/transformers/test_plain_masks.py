"""What layers get is an ordinary tensor, or eager's mask if the model looks at it."""

import subprocess
import sys

import pytest
import torch

from tests.harness import DEVICE
from tests.shims.transformers.models import (
    NO_DROPOUT,
    assert_near,
    assert_same,
    batch,
    pair,
    positions,
    rows,
    separately,
    tokens,
    unpadded,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")


def offloading():
    """As TRL's `OffloadActivations` does: a new tensor like the saved one, with its strides put back on."""

    def pack(x):
        return torch.empty_like(x, device="cpu").copy_(x.detach()), x.device, x.stride()

    def unpack(saved):
        copy, device, stride = saved
        return copy.to(device) if 0 not in stride else copy.to(device).as_strided(copy.shape, stride)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


@pytest.mark.parametrize("how", ["padded", "unpadded", "packed"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "bert"])  # they pass the mask by position, so it is saved
def test_a_checkpointed_layer_whose_inputs_are_offloaded(name, reentrant, how, calls):
    ours, eager = unpadded(name)[:2] if how == "unpadded" else pair(name, **NO_DROPOUT)
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    ids, keep = tokens(2, 12), rows("1" * 12, "1" * 7 + "0" * 5).bool()
    with offloading():
        if how == "packed":
            got = ours(ids[keep][None], position_ids=positions(12, 7)).logits[0]
        else:
            got = ours(ids, attention_mask=keep).logits[keep]
    assert_same(ours, got, eager, eager(ids, attention_mask=keep).logits[keep])
    assert all(call.get("bias") is None for call in calls)


@pytest.mark.parametrize("unpads", [False, True])
def test_a_layers_arguments_may_be_copied_and_kept(unpads):
    (ours, _), inputs, kept = unpadded("mistral")[:2] if unpads else pair("mistral"), batch("left"), []
    layer = ours.model.layers[1]
    with layer.register_forward_hook(lambda *seen: kept.extend(seen[1:]), with_kwargs=True):
        ours(**inputs, use_cache=False)
    args, kwargs, out = kept
    mask = kwargs["attention_mask"]
    assert (type(mask), mask.is_contiguous(), mask.dtype) == (torch.Tensor, True, torch.int32)
    assert_near(layer(*args, **kwargs | {"attention_mask": torch.tensor(mask.tolist()).to(mask)}), out)


def hide_second_key(module, args, kwargs):
    mask = kwargs["attention_mask"]
    hidden = mask.masked_fill(torch.arange(mask.shape[-1], device=DEVICE) == 1, torch.finfo(mask.dtype).min)
    return args, kwargs | {"attention_mask": hidden}


def hide_in_place(module, args, kwargs):
    kwargs["attention_mask"][..., 1] = torch.finfo().min


@pytest.mark.parametrize("unpads", [False, True])
@pytest.mark.parametrize("edit", [hide_second_key, hide_in_place])
def test_a_hook_that_edits_the_mask_gets_eagers(edit, unpads):
    (ours, eager), inputs = unpadded("llama")[:2] if unpads else pair("llama"), batch()
    ours(**inputs)
    for model in (ours, eager):
        model.model.layers[0].self_attn.register_forward_pre_hook(edit, with_kwargs=True)
    for _ in range(2):
        assert_same(ours, ours(**inputs).loss, eager, eager(**inputs).loss)


def test_a_model_that_reads_its_mask_in_a_checkpointed_first_step():
    (ours, eager), inputs = pair("bloom"), batch()
    ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    with offloading():
        got = ours(**inputs).loss
    assert_same(ours, got, eager, eager(**inputs).loss)


def test_an_edit_that_was_not_seen_before_is_refused():
    (ours, _), inputs, edits = pair("llama"), batch(), []

    def hook(module, args, kwargs):
        if edits:
            kwargs["attention_mask"].zero_()

    ours.model.layers[0].register_forward_pre_hook(hook, with_kwargs=True)
    ours(**inputs)
    edits.append(True)
    with pytest.raises(ValueError, match="mask was edited"):
        ours(**inputs)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("unpads", [False, True])
def test_gradients_of_each_row_with_its_own_mask(unpads):
    (ours, eager), inputs = unpadded("mistral")[:2] if unpads else pair("mistral"), batch("left")

    def gradients(model):
        def loss(weights, ids, mask):
            arguments = {"position_ids": (mask.cumsum(0) - 1).clamp(min=0)[None], "use_cache": False}
            logits = torch.func.functional_call(model, weights, (ids[None], mask[None]), arguments).logits
            return (logits[0].square().sum(1) * mask).sum()

        weights = {name: x.detach() for name, x in model.named_parameters()}
        return torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(
            weights, inputs["input_ids"], inputs["attention_mask"]
        )

    for (name, got), expected in zip(gradients(ours).items(), gradients(eager).values()):
        assert_near(got, expected, name, 2e-3)


def test_in_inference_mode():
    (ours, eager), ids = pair("gemma2"), tokens(1, 9)
    with torch.inference_mode():
        assert_near(ours(ids, position_ids=positions(4, 5)).logits, separately(eager, ids, [4, 5]))
        (ours, eager, _), inputs = unpadded("gemma2"), batch()
        assert_near(ours(**inputs).loss, eager(**inputs).loss)


def test_register_and_unpad_model_can_be_undone():
    """In a process of its own, where nothing else holds the registration."""
    script = """
import torch, transformers as t
from transformers.models.qwen2_vl import modeling_qwen2_vl as vl
from anyattn.shims.transformers import register, unpad_model

def state():
    classes = t.PreTrainedModel, t.GPT2Model, vl.Qwen2VisionTransformerPretrainedModel, vl.VisionAttention
    methods = [[x for x in vars(kind).values() if callable(x) or isinstance(x, property)] for kind in classes]
    return methods, [*vars(t.masking_utils).values()], [*t.AttentionInterface()], [*t.AttentionMaskInterface()]

model, before = t.GPT2Model(t.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=9)), state()
with register():
    with register(), unpad_model(model):
        sizes = {"depth": 1, "embed_dim": 8, "hidden_size": 8, "num_heads": 1}
        vl.Qwen2VisionTransformerPretrainedModel(vl.Qwen2VLVisionConfig(**sizes, attn_implementation="anyattn"))
    assert state() != before
assert state() == before
model(torch.tensor([[1, 2]]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
