"""Scores GRPO responses with each prompt computed once, and compares that with repeating the prompts.

python examples/grpo_shared_prefix.py                 # a small Llama with random weights
python examples/grpo_shared_prefix.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

import anyattn as aa
from anyattn.shims.transformers import register

Groups = list[tuple[Tensor, list[Tensor]]]  # each prompt, with its responses


def token_log_probs(logits: Tensor, tokens: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy(logits.float(), tokens, reduction="none")


def score_shared(model: Any, groups: Groups) -> Tensor:
    """The log-probability of every response token, from one row that holds each prompt once."""
    packing = aa.Packing.from_groups(
        [len(prompt) for prompt, _ in groups], [[len(response) for response in group] for _, group in groups]
    ).to(model.device)
    tokens = torch.cat([part for prompt, group in groups for part in (prompt, *group)])
    is_response = (packing.groups[:, 0] >= 0).repeat_interleave(packing.lengths)
    # A response's first token is predicted by its prompt's last, which is not the token before it in the row.
    predictors = packing.previous[is_response]
    logits = model(tokens[None], packing=packing, logits_to_keep=predictors, use_cache=False).logits[0]
    return token_log_probs(logits, tokens[is_response])


def score_repeated(model: Any, groups: Groups) -> Tensor:
    """The same, from one row that repeats the prompt before each of its responses."""
    pairs = [(prompt, response) for prompt, group in groups for response in group]
    tokens = torch.cat([part for pair in pairs for part in pair])
    positions = torch.cat([torch.arange(len(a) + len(b)) for a, b in pairs]).to(model.device)
    is_response = torch.cat([torch.arange(len(a) + len(b)) >= len(a) for a, b in pairs]).to(model.device)
    predictors = is_response.nonzero()[:, 0] - 1
    logits = model(tokens[None], position_ids=positions[None], logits_to_keep=predictors, use_cache=False).logits[0]
    return token_log_probs(logits, tokens[is_response])


def step(model: Any, score: Callable[[Any, Groups], Tensor], groups: Groups, advantages: Tensor) -> dict[str, Any]:
    """One policy-gradient pass. Its memory is what autograd keeps for the backward, the weights aside."""
    device_module, kept = torch.get_device_module(model.device), {}

    def keep(x: Tensor) -> Tensor:
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    model.zero_grad()
    device_module.synchronize()
    start = time.perf_counter()
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        log_probs = score(model, groups)
    (-(advantages * log_probs).mean()).backward()
    device_module.synchronize()
    seconds = time.perf_counter() - start
    weights = {x.untyped_storage().data_ptr() for x in model.parameters()}
    return {
        "seconds": seconds,
        "MiB": sum(size for address, size in kept.items() if address not in weights) / 2**20,
        "log-probabilities": log_probs.detach(),
        "gradients": torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None]).float(),
    }


def load(name: str | None, dtype: torch.dtype) -> Any:
    options = {"attn_implementation": "anyattn", "dtype": dtype}
    if name:
        return AutoModelForCausalLM.from_pretrained(name, **options)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=1024, num_hidden_layers=4, **sizes), **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a causal language model's name or folder")
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--responses", type=int, default=8, help="for each prompt")
    parser.add_argument("--prompt-length", type=int, default=256)
    parser.add_argument("--response-length", type=int, default=64, help="the longest")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    if min(args.prompts, args.responses - 1, args.prompt_length, args.response_length) < 1:
        parser.error("needs at least one prompt, two responses, and lengths of at least 1")

    register()
    torch.manual_seed(0)
    device = aa.current_platform().device
    model = load(args.model, getattr(torch, args.dtype)).to(device).eval()  # no dropout, so that the two agree

    def text(length: int) -> Tensor:
        return torch.randint(model.config.vocab_size, (length,)).to(device)

    lengths = torch.randint(1, args.response_length + 1, (args.prompts, args.responses))
    groups = [(text(args.prompt_length), [text(length) for length in group]) for group in lengths.tolist()]
    rewards = torch.rand(lengths.shape)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
    advantages = advantages.flatten().repeat_interleave(lengths.flatten()).to(device)

    results = []
    for name, score in (("repeated prompts", score_repeated), ("shared prompts", score_shared)):
        step(model, score, groups, advantages)  # the first pass compiles kernels
        results.append(result := step(model, score, groups, advantages))
        print(f"{name:<17} {1000 * result['seconds']:8.1f} ms  {result['MiB']:8.1f} MiB of activations")
    repeated, shared = results
    time_saved, memory_saved = (1 - shared[name] / repeated[name] for name in ("seconds", "MiB"))
    print(f"saved: {time_saved:.0%} of the time, {memory_saved:.0%} of the memory")
    for name in ("log-probabilities", "gradients"):
        error = (shared[name] - repeated[name]).norm() / repeated[name].norm()
        print(f"{name} differ by {error:.1e} (relative)")
        if not error < (1e-3 if args.dtype == "float32" else 0.1):
            raise SystemExit(f"the {name} do not match")


if __name__ == "__main__":
    main()
