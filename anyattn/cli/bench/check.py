"""Checks a contender against the attention formula in float32.

The output's gradient is non-zero only at a random sample of queries. The formula then needs only their scores, yet
gives every element of every gradient.
"""

import math

import torch
from torch import Tensor

from anyattn.cli.bench.problem import Contender, Problem, alibi_bias

SAMPLED_QUERIES = 256
TOLERANCE = {torch.float32: 1e-3, torch.float16: 4e-3, torch.bfloat16: 1.5e-2}


class WrongResultError(Exception):
    pass


def formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float = 0.0,
) -> Tensor:
    """Plain torch attention on `[B, H, S, D]`, with grouped heads. Hidden scores are low, not infinite."""
    grouped = (q.shape[0], k.shape[1], -1)
    scores = (q.reshape(*grouped, q.shape[-1]) @ k.mT * q.shape[-1] ** -0.5).view(*q.shape[:-1], -1)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = scores if bias is None else scores + bias
    scores = scores if mask is None else scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = sinks.to(scores.dtype).view(-1, 1, 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return (weights.reshape(*grouped, k.shape[-2]) @ v).view(*q.shape[:-1], -1)


def require_close(name: str, got: Tensor, expected: Tensor, tolerance: float) -> None:
    if got.shape != expected.shape:
        raise WrongResultError(f"{name} has shape {tuple(got.shape)}, not {tuple(expected.shape)}")
    if not torch.equal(got, expected) and not (error := relative_error(got, expected)) < tolerance:
        raise WrongResultError(f"{name} has a relative error of {error:.2g}")


def check(problem: Problem, contender: Contender) -> None:
    """Raises WrongResultError unless the output at the sampled queries, and all gradients, match the formula."""
    rows = problem.arange(problem.rows)[:, None]
    count = max(4, SAMPLED_QUERIES // problem.rows)
    order = torch.rand(problem.rows, problem.q_length, device=problem.device)
    order[:, [0, -1]] = 2  # the edges of the first and last tiles
    queries = order.topk(min(count, problem.q_length)).indices
    mask = problem.mask(queries)
    # Libraries disagree about a query that sees no key, so such queries take no part.
    counted = torch.tensor(True, device=problem.device) if mask is None else mask.any(-1)[:, 0, :, None, None]
    if mask is not None and problem.workload.dropout:  # or the few queries that see few keys would rule the statistics
        counted = mask.sum(-1)[:, 0, :, None, None].sqrt().to(problem.dtype)
    grad = problem.v.new_empty(*queries.shape, problem.workload.heads, problem.v.shape[-1]).normal_() * counted

    leaves = [x.detach().requires_grad_() for x in (problem.q, problem.k, problem.v, *problem.learned)]
    out = contender.restore(contender.attend(*map(contender.arrange, leaves[:3]), *leaves[3:]))[rows, queries]
    dq, *other_grads = torch.autograd.grad(out, leaves, grad, allow_unused=True)
    results = [out.detach() * counted, dq[rows, queries], *other_grads]
    dq[rows, queries] = 0
    if dq.any():
        raise WrongResultError("dq is not zero at queries whose output has no gradient")

    expected = _expected(problem, queries, mask, grad)
    expected[0] *= counted
    for name, got, wanted in zip(("out", "dq", "dk", "dv", "the learned tensor's gradient"), results, expected):
        if got is None:
            raise WrongResultError(f"{name} is missing")
        if problem.workload.dropout:
            _require_dropped(name, got.float(), wanted, problem.workload.dropout)
        else:
            require_close(name, got.float(), wanted, TOLERANCE[problem.dtype])


def _expected(problem: Problem, queries: Tensor, mask: Tensor | None, grad: Tensor) -> list[Tensor]:
    workload, sampled = problem.workload, problem.q[problem.arange(problem.rows)[:, None], queries]
    leaves = [x.detach().float().requires_grad_() for x in (sampled, problem.k, problem.v, *problem.learned)]
    group, parts = workload.heads // workload.kv_heads, []
    for kv_head in range(workload.kv_heads):  # one at a time, to keep the scores small
        heads = slice(kv_head * group, (kv_head + 1) * group)
        q, k, v = leaves[0][:, :, heads].transpose(1, 2), leaves[1][:, None, :, kv_head], leaves[2][:, None, :, kv_head]
        bias = leaves[3][0, heads][:, queries].transpose(0, 1) if workload.bias else None
        if problem.slopes is not None:
            keys = problem.arange(problem.k_length)
            bias = alibi_bias(problem.slopes[heads, None, None], queries[:, None, :, None], keys)
        sinks = leaves[3][heads] if workload.sinks else None
        out = formula(q, k, v, mask, bias, sinks, workload.softcap).transpose(1, 2)
        out.backward(grad[:, :, heads].float())
        parts.append(out.detach())
    return [torch.cat(parts, 2), *(leaf.grad for leaf in leaves if leaf.grad is not None)]


def relative_error(got: Tensor, expected: Tensor) -> float:
    return (torch.linalg.vector_norm(got.float() - expected) / torch.linalg.vector_norm(expected.float())).item()


def _require_dropped(name: str, got: Tensor, expected: Tensor, dropout: float) -> None:
    """Each library draws its own mask, so compare statistics: no bias, and the noise that this rate causes."""
    slope = ((got * expected).sum() / expected.square().sum()).item()
    noise = relative_error(got, expected) / math.sqrt(dropout / (1 - dropout))
    if not (abs(slope - 1) < 0.05 and 0.75 < noise < 1.33):
        raise WrongResultError(f"{name} is {slope:.2f} of the undropped result, with {noise:.2f} of the expected noise")
