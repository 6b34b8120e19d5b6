"""Two CPU processes: DDP, FSDP2, and torch's `context_parallel`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel

from anyattn.shims.transformers import unpad_model
from tests.harness import DEVICE
from tests.ranks import World
from tests.shims.transformers.models import assert_near, batch, pair, positions, rows, tokens, tokens_seen


def averages(mesh):
    """On gloo, torch 2.7's FSDP adds the ranks' gradients up."""
    layer = fully_shard(torch.nn.Linear(2, 2), mesh=mesh)
    layer(torch.ones(1, 2)).sum().backward()
    return layer.bias.grad.full_tensor()[0] == 1


def data_parallel(rank, mesh, sharded, logits):
    """One rank's labels read the padding and the other's do not, so they take different paths."""
    (ours, eager), batches = pair("llama", tie_word_embeddings=False), [batch("left"), batch()]
    batches[1]["labels"] = batches[1]["input_ids"]
    handle, layer = unpad_model(ours.train(), logits=logits), ours.model.layers[1]
    if sharded:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
        for part in (*ours.model.layers, ours.lm_head, ours):
            fully_shard(part, mesh=mesh)
    model, seen = ours if sharded else torch.nn.parallel.DistributedDataParallel(ours), tokens_seen(layer.mlp)
    for _ in range(2):
        model(**batches[rank]).loss.backward()
        assert seen[-1] == (19, 30)[rank], handle
    factor = 2 if sharded and not averages(mesh) else 1
    sum(factor * eager(**inputs).loss for inputs in batches).backward()
    for (name, a), b in zip(ours.named_parameters(), eager.parameters()):
        assert_near(a.grad.full_tensor() if sharded else a.grad, b.grad, name, 2e-3)


def across_ranks(mesh):
    """The same as sdpa, which on a CPU may be torch's own refusal."""
    (ours, _), ids = pair("llama"), tokens(1, 16)
    sdpa = copy.deepcopy(ours)
    sdpa.set_attn_implementation("sdpa")

    def outcome(model, **inputs):
        shard, places = ids.clone(), positions(16)
        with context_parallel(mesh, buffers=[shard, places], buffer_seq_dims=[1, 1]):
            try:
                return model(shard, position_ids=places, use_cache=False, **inputs).logits
            except Exception as error:
                return error

    assert "context_parallel serves only" in str(outcome(ours, attention_mask=rows("11111110")))
    for model in (ours, sdpa):
        for layer in model.model.layers:  # as accelerate does
            changes = {"attention_mask": None, "is_causal": True}
            layer.self_attn.register_forward_pre_hook(lambda _, a, k, c=changes: (a, k | c), with_kwargs=True)
    got, expected = outcome(ours), outcome(sdpa)
    if isinstance(expected, Exception):
        assert isinstance(got, (RuntimeError, NotImplementedError))
    else:
        assert_near(got, expected)


def work():
    rank, mesh = dist.get_rank(), dist.device_mesh.init_device_mesh("cpu", (2,))
    for sharded in (False, True):
        for logits in (True, False):
            data_parallel(rank, mesh, sharded, logits)
    across_ranks(mesh)


def test_under_context_parallel_attention_is_torchs_own(monkeypatch, calls):
    """A stand-in for the function that torch puts in place. A shard's position ids jump, but mark no documents."""
    (ours, eager), ids, places = pair("llama"), tokens(1, 6), torch.tensor([[0, 1, 2, 9, 10, 11]], device=DEVICE)
    sdpa, seen = torch.nn.functional.scaled_dot_product_attention, []

    def across(*tensors, **options):
        seen.append(options["is_causal"])
        return sdpa(*tensors, **options)

    across.__module__ = "torch.distributed.tensor.experimental._attention"
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", across)
    got = ours(ids, position_ids=places, use_cache=False).logits
    assert_near(got, eager(ids, torch.ones_like(ids), position_ids=places).logits)
    assert (seen, calls) == ([True, True], [])


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the ranks would share one device")
def test_two_ranks(tmp_path_factory):
    with World(2, tmp_path_factory) as world:
        world.run(work)
