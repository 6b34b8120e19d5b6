"""One step of the short-sequence backward. Scores are `[keys, queries]`, and so feed dk and dv from registers."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from anyattn.kernels.hopper import heads, options, pipeline, scheduler, softmax, wgmma
from anyattn.kernels.hopper.arguments import ROWS, Config, Scales, Sizes
from anyattn.kernels.hopper.pipeline import opaque_zero, paired, stage, wait
from anyattn.kernels.hopper.primitives import if_kept, sync_warps, tanh
from anyattn.kernels.hopper.short import biases, key_biases
from anyattn.kernels.hopper.short.backward_shared import HOLES, MORE, Shared, Step, next_step
from anyattn.kernels.hopper.short.biases import Learned
from anyattn.kernels.hopper.tma_copy import Coords
from anyattn.kernels.portable.arguments import Dropout, Slopes, Stats
from anyattn.kernels.portable.scores import INFINITY, LOG2E


class Given(NamedTuple):
    bias: Any  # its descriptor and its inbox
    learned: Learned
    terms: Stats  # a bias for each key
    slopes: Slopes
    noise: Dropout
    sizes: Sizes
    scales: Scales


class Cursor(NamedTuple):
    t: Any  # of the first block of keys that the step meets
    n: Any
    taken: Any
    gap: Any  # that block's first key is on the diagonal of this row
    flags: Any


@gluon.jit
def _bias_coords(sizes: Sizes, step: Step, HALF: gl.constexpr) -> gl.tuple:
    """The queries of a dense call's step, and the first key of one of its blocks."""
    shift = scheduler.diagonal(sizes.q_len.to(gl.int32), sizes.k_len.to(gl.int32), sizes)
    return Coords(step.sequence, step.token, step.head), step.gap + step.token + shift + HALF * ROWS


@gluon.jit
def request_bias(bias: gl.tuple, sizes: Sizes, step: Step, HALF: gl.constexpr) -> None:
    biases.request(bias[0], bias[1], *_bias_coords(sizes, step, HALF))


@gluon.jit
def _by_query(stages: gl.shared_memory_descriptor, n: gl.tensor, QUERIES: gl.constexpr) -> gl.tensor:
    return wgmma.by_column(stage(stages, n), QUERIES)


@gluon.jit
def _masked(
    x: gl.tensor, tags: gl.tensor, gap: gl.tensor, holes: gl.tensor, noise: Dropout, sizes: Sizes, spec: Config
) -> gl.tensor:
    ALWAYS: gl.constexpr = noise is not None and not spec.SOFTCAP  # with a second branch, ptxas runs out of registers
    if spec.LEFT or spec.RIGHT:
        low, high = gap - sizes.right.to(gl.int32), gap + sizes.left.to(gl.int32)
        if holes | (low + ROWS - 1 > 0):
            first = gl.where(tags != 0, low + wgmma.row_index(ROWS), ROWS)
            x = gl.where(wgmma.between(first, None, ROWS), x, -INFINITY)
        if spec.LEFT and (ALWAYS or high < ROWS - 1):
            x = gl.where(wgmma.between(None, high + wgmma.row_index(ROWS), ROWS), x, -INFINITY)
    else:
        x = gl.where((tags != 0)[:, None], x, -INFINITY)
    return x


@gluon.jit
def _through_softmax(
    weights: gl.tensor, running: gl.tensor, tags: gl.tensor, shared: Shared, n: gl.tensor, noise: Dropout
) -> gl.tuple:
    """The weights that dropout keeps, and the logits' gradient, both before dropout's scale.

    `running` is the matmul that gives the weights' gradient.
    """
    QUERIES: gl.constexpr = weights.shape[1]
    if noise is None:
        delta = _by_query(shared.deltas, n, QUERIES)
        kept, grad_logits = weights, weights * (warpgroup_mma_wait(0, deps=[running]) - delta)
    else:
        grad_weights, delta = warpgroup_mma_wait(0, deps=[running]), _by_query(shared.deltas, n, QUERIES)
        kept = if_kept(weights, tags[:, None], _by_query(shared.noise, n, QUERIES), noise.threshold)
        grad_logits = kept * grad_weights - weights * delta
    return kept, grad_logits


@gluon.jit
def _take_bias(
    bias: gl.tuple, at: Cursor, sizes: Sizes, shared: Shared, HALF: gl.constexpr, LAST: gl.constexpr
) -> gl.tensor:
    """A block's block. The next is requested in its place."""
    bias_block = biases.take(bias[1], at.taken + HALF, True)
    sync_warps()
    if not LAST:
        request_bias(bias, sizes, Step(*pipeline.read_message(shared.steps, at.n)), 1)
    elif at.flags & MORE != 0:
        request_bias(bias, sizes, next_step(shared, at.n + 1), 0)
    return bias_block


@gluon.jit
def run_step(
    accs: gl.tuple,
    at: Cursor,
    given: Given,
    shared: Shared,
    spec: Config,
    QUERIES: gl.constexpr,
    BRANCH: gl.constexpr,
) -> gl.tuple:
    """Adds to the keys' and the values' gradients of one or two blocks. Also gives their part of dq.

    Queries past `QUERIES` must not exist. `BRANCH` differs between the callers.
    """
    HALVES: gl.constexpr = len(accs) // 2
    bias, terms, noise, sizes, scales = given.bias, given.terms, given.noise, given.sizes, given.scales
    wait(shared.queries.full, at.n)
    done: gl.tuple = ()
    running: gl.tuple = ()
    for half in gl.static_range(HALVES):
        zero = opaque_zero(at.n, 3 * BRANCH + half)
        t, n = at.t + zero, at.n + zero
        q, grad_out = paired(shared.queries, n, 0).slice(0, QUERIES), paired(shared.queries, n, 1).slice(0, QUERIES)
        scores = heads.start_scores(paired(shared.keys.pipe, t + half, 0), q, spec.HEAD_WIDTH)
        if terms is not None:
            queries, key = _bias_coords(sizes, Step(*pipeline.read_message(shared.steps, n)), half)
            key_bias = key_biases.load_by_row(terms, options.row_of(terms, queries.outer, queries.head), key, QUERIES)
        if given.slopes is not None:
            step = Step(*pipeline.read_message(shared.steps, n))
            slope = options.load_slopes(given.slopes, step.sequence, step.head)
        if half == 0:
            wait(shared.measured, n)
        else:
            done = warpgroup_mma_wait(1, deps=running)[:2]
        if bias is not None:  # added before the next matmul starts, which leaves it registers
            bias_block = _take_bias(bias, at, sizes, shared, half, half == HALVES - 1)
            x = gl.fma(warpgroup_mma_wait(0, deps=[scores]), scales.products, bias_block.to(gl.float32))
        row_lse = _by_query(shared.lse, n, QUERIES)
        tags = stage(shared.keys.tags, t + half).load(gl.SliceLayout(1, wgmma.layout(QUERIES)))
        if bias is not None:
            exponent = (x - row_lse) * LOG2E + _by_query(shared.gains, n, QUERIES)
        grad_weights = heads.start_scores(paired(shared.keys.pipe, t + half, 1), grad_out, spec.VALUE_WIDTH)
        if bias is None:
            x = warpgroup_mma_wait(1, deps=[scores])
            if spec.SOFTCAP:
                x = tanh(x * scales.tanh)
            if terms is None:
                logits = x if given.slopes is None else options.with_alibi(x, slope, at.gap + half * ROWS, scales, 1)
                exponent = softmax.exponent(logits, scales.logits, row_lse, spec.EXACT_SCALE)
            else:
                exponent = (gl.fma(x, scales.products, key_bias) - row_lse) * LOG2E + _by_query(
                    shared.gains, n, QUERIES
                )
        weights = gl.exp2(_masked(exponent, tags, at.gap + half * ROWS, at.flags & HOLES != 0, noise, sizes, spec))
        kept, grad_scores = _through_softmax(weights, grad_weights, tags, shared, n, noise)
        if given.learned is not None:
            queries, key = _bias_coords(sizes, Step(*pipeline.read_message(shared.steps, n)), half)
            if spec.OWN_BIAS:
                biases.store(given.learned, sizes, queries, key, grad_scores * scales.kept)
            else:
                biases.send(given.learned, queries, key, grad_scores)
        grad_scores = (grad_scores * (1.0 - x * x) if spec.SOFTCAP else grad_scores).to(q.dtype)
        kept, passed = (
            wgmma.operand(kept, q.dtype, spec.VALUE_WIDTH),
            wgmma.operand(grad_scores, q.dtype, spec.HEAD_WIDTH),
        )
        values = warpgroup_mma(kept, heads.columns(grad_out, 0, spec.VALUE_WIDTH), accs[2 * half + 1], is_async=True)
        running = (
            warpgroup_mma(passed, heads.columns(q, 0, spec.HEAD_WIDTH), accs[2 * half], is_async=True),
            values,
            kept,
            passed,
        )
        if half > 0:
            pipeline.wait_empty(shared.sent, n)
        shared.grad_scores.index(half + zero).store(wgmma.widened(grad_scores, ROWS))
    fence_async_shared()
    sync_warps()
    acc_dq, zero = wgmma.zeros(spec.HEAD_WIDTH), opaque_zero(at.n, 3 * BRANCH + 2)
    for half in gl.static_range(HALVES):
        turned = shared.grad_scores.index(half + zero).permute((1, 0))
        k = heads.columns(paired(shared.keys.pipe, at.t + half + zero, 0), 0, spec.HEAD_WIDTH)
        acc_dq = warpgroup_mma(turned, k, acc_dq, use_acc=half > 0, is_async=True)
    if HALVES == 1:
        pipeline.wait_empty(shared.sent, n)
    acc_dk, acc_dv, _, _, acc_dq = warpgroup_mma_wait(0, deps=running + (acc_dq,))  # noqa: RUF005
    return done + (acc_dk, acc_dv), acc_dq  # noqa: RUF005
