"""The flash_attn shim's cross-entropy, against torch's in float64."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from anyattn.shims.flash_attn.losses.cross_entropy import CrossEntropyLoss
from anyattn.shims.flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from tests.harness import DEVICE, HALF
from tests.paths import both_paths  # noqa: F401

on_both_paths = pytest.mark.usefixtures("both_paths")
EVERYTHING = {"label_smoothing": 0.2, "logit_scale": 0.7, "lse_square_scale": 0.01}


def definition(logits, labels, grad, label_smoothing=0.0, logit_scale=1.0, lse_square_scale=0.0):
    """The losses, the z-losses and the logits' gradient."""
    exact = logits.detach().double().requires_grad_()
    z = lse_square_scale * (exact * logit_scale).logsumexp(1).square() * (labels != -100)
    losses = F.cross_entropy(exact * logit_scale, labels, reduction="none", label_smoothing=label_smoothing) + z
    return losses.float(), z.float(), torch.autograd.grad(losses, exact, grad)[0].to(logits.dtype)


def results(logits, labels, grad, function=cross_entropy_loss, **options):
    losses, z_losses = function(logits.requires_grad_(), labels, **options)
    assert not z_losses.requires_grad
    return losses, z_losses, torch.autograd.grad(losses, logits, grad)[0]


def problem(rows, classes, dtype=torch.float32, device=DEVICE):
    labels = torch.randint(classes, (rows,), device=device)
    labels[1::3] = -100
    return (3 * torch.randn(rows, classes, device=device)).to(dtype), labels, torch.randn(rows, device=device)


@on_both_paths
@pytest.mark.parametrize("seed", range(10))
def test_random_calls(seed):
    draw = random.Random(seed)
    logits, labels, grad = problem(
        draw.choice([0, 1, 5, 5]), draw.choice([1, 37, 4104, 70001]), [HALF, torch.float32][seed % 2]
    )
    logits = logits.T.contiguous().T if draw.random() < 0.3 else logits
    options, inplace = dict(draw.sample(sorted(EVERYTHING.items()), draw.randint(0, 3))), draw.random() < 0.5
    wanted, before = definition(logits, labels, grad, **options), logits.clone()
    lse = logits.float().logsumexp(1) if draw.random() < 0.3 else None
    ours = results(logits, labels, grad, precomputed_lse=lse, inplace_backward=inplace, **options)
    torch.testing.assert_close(ours[:2], wanted[:2], rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(ours[2], wanted[2])
    assert torch.equal(logits, ours[2] if inplace else before)


@on_both_paths
@pytest.mark.parametrize(("classes", "spare"), [(3, 0), (21, 0), (21, 2)])
def test_every_label_at_every_alignment(classes, spare):
    logits, _, grad = problem(3 * classes, classes + spare)
    given = logits[:, :classes], torch.arange(3 * classes, device=DEVICE) // 3, grad
    torch.testing.assert_close(results(*given, **EVERYTHING), definition(*given, **EVERYTHING))


@on_both_paths
def test_banned_classes_and_nan_in_ignored_rows():
    logits, labels, grad = problem(3, 8200)
    logits[:, :8195], labels[::2] = -torch.inf, 8197
    wanted = definition(logits, labels, grad)
    logits[1], grad[1] = torch.nan, torch.nan
    torch.testing.assert_close(results(logits, labels, grad), wanted)


@on_both_paths
def test_a_label_outside_the_vocabulary_costs_nothing():
    logits, _, grad = problem(2, 8)
    losses, _, gradient = results(logits, torch.tensor([8, -1], device=DEVICE), grad)
    assert not losses.any()
    assert not gradient.any()


@on_both_paths
def test_overwritten_logits_are_not_read_by_another_backward():
    logits, labels, _ = problem(2, 8)
    logits = logits.requires_grad_() * 2
    other = logits.logsumexp(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (other + cross_entropy_loss(logits, labels, inplace_backward=True)[0]).sum().backward()


def test_a_vocabulary_split_over_ranks():
    logits, labels, grad = problem(7, 24, device="cpu")
    store = dist.HashStore()

    def rank(index):
        group = dist.ProcessGroupGloo(store, index, 2)
        return results(logits.chunk(2, 1)[index].clone(), labels, grad, process_group=group, **EVERYTHING)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(rank, range(2))
    torch.testing.assert_close(first[:2], second[:2])
    torch.testing.assert_close(
        (*first[:2], torch.cat([first[2], second[2]], 1)), definition(logits, labels, grad, **EVERYTHING)
    )


def test_compiled():
    torch._dynamo.reset()
    compiled, given = torch.compile(cross_entropy_loss, fullgraph=True, backend="aot_eager"), problem(5, 37)
    ours = results(*given, function=compiled, inplace_backward=True, **EVERYTHING)
    torch.testing.assert_close(ours, definition(*given, **EVERYTHING))


@pytest.mark.parametrize("reduction", ["mean", " Sum", "none"])
def test_the_module(reduction):
    logits, labels, _ = problem(5, 37)
    labels = labels.clamp(min=3)
    loss, z_loss = CrossEntropyLoss(3, reduction, 0.1, return_z_loss=True)(logits, labels)
    wanted = F.cross_entropy(logits, labels, ignore_index=3, reduction=reduction.strip().lower(), label_smoothing=0.1)
    torch.testing.assert_close((loss, z_loss), (wanted, 0 * wanted))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"logits": torch.ones(1, 2, 3)}, r"\[N, V\]"),
        ({"labels": torch.zeros(3, dtype=torch.long)}, r"labels must be \[2\]"),
        ({"labels": torch.zeros(2)}, "integers"),
        ({"label_smoothing": 2}, "label_smoothing"),
        ({"logit_scale": 0}, "logit_scale"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        cross_entropy_loss(**{"logits": torch.ones(2, 3), "labels": torch.tensor([0, 1]), **options})


@pytest.mark.gpu
def test_two_billion_logits_need_no_more_memory():
    logits = torch.zeros(2**14 + 8, 2**17, dtype=HALF, device=DEVICE)
    logits[-2:], labels, grad = problem(2, 2**17, HALF)
    wanted = definition(logits[-2:], labels, grad)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours = results(logits, labels.repeat(2**13 + 4), grad.repeat(2**13 + 4), inplace_backward=True)
    assert torch.cuda.max_memory_allocated() - before < 2**22
    torch.testing.assert_close([x[-2:] for x in ours], list(wanted))
