"""Every row of the device's tile table gives right results. ANYATTN_TEST_TARGET lends it another target's table."""

import pytest
import torch

import anyattn as aa
from tests import oracle
from tests.harness import DEVICE, HALF, attend, check, compare, device_for, inputs

pytest.importorskip("triton")

from anyattn.kernels.portable import arguments, configs, tables

pytestmark = pytest.mark.usefixtures("poisoned")
FAMILY = tables.family(tables.target(torch.empty(0, device=DEVICE).device))
ROWS = [(row, "other") for row in tables.TABLES[FAMILY]] + [key[1:] for key in tables.CLASSES if key[0] == FAMILY]
TOKENS = 300  # more than two of any tile


def causal(device):
    return torch.ones(TOKENS, TOKENS, dtype=torch.bool, device=device).tril()


def check_ranges(q, k, v):
    ids = torch.arange(TOKENS, device=q.device)[None] // 70 - 1
    mask = causal(q.device) | (ids == ids.T) & (ids >= 0)
    ranges = aa.RangeMask.from_blocks(ids)
    compare(lambda *x: (attend("triton", *x, mask=ranges), None), lambda *x: oracle.attention(*x, mask=mask), [q, k, v])


@pytest.mark.gpu
@pytest.mark.parametrize("head_bytes, call_class", ROWS)
def test_a_row(head_bytes, call_class):
    device, dtype = device_for("triton"), torch.float32 if call_class == "float32" or head_bytes > 1024 else HALF
    q, k, v = inputs(device, (1, TOKENS), size=head_bytes // dtype.itemsize, dtype=dtype)
    if call_class == "ranges":
        return check_ranges(q, k, v)
    if call_class in ("other", "float32"):
        return check("triton", q[0], k[0], v[0], lengths=[TOKENS - 20, 20], causal=True)
    options = {
        "dense": {},
        "listed": {"mask": (torch.rand(TOKENS, TOKENS, device=device) < 0.8) | causal(device)},
        "bias": {"bias": torch.randn(4, TOKENS, TOKENS, device=device, dtype=HALF, requires_grad=True)},
        "blocks": {"block_mask": aa.BlockMask(torch.ones(1, 1, 3, 3, dtype=torch.bool, device=device).tril(), 128)},
    }
    return check("triton", q, k, v, **options[call_class])


@pytest.mark.parametrize("narrowest, widest", [(16, 32), (16, 64), (16, 512), (64, 32), (64, 256)])
def test_parts_cover_a_head_and_none_is_empty(narrowest, widest):
    for size in range(1, 513):
        x = arguments.rows(torch.empty(1, 1, size, device="meta"), narrowest, widest)
        widths = [x.MAIN] * x.MAINS + [x.REST] * bool(x.REST)
        assert sum(widths[:-1]) < size <= sum(widths)
        assert all(narrowest <= width <= max(widest, narrowest) and width.bit_count() == 1 for width in widths)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU runs them under ANYATTN_TEST_TARGET")
@pytest.mark.parametrize("size, lengths", [(144, None), (128, [70, 40])])
def test_a_head_of_many_parts_on_amperes_tiles(monkeypatch, size, lengths):
    device = device_for("triton")
    monkeypatch.setitem(tables.TARGETS, "sm90", tables.TARGETS["sm80"])
    monkeypatch.setattr(configs, "_passes", configs._passes.__wrapped__)
    tensors = inputs(device, (110,) if lengths else (1, 110), heads=2, kv_heads=1, size=size, value_size=80)
    check("triton", *tensors, lengths=lengths, causal=True)
