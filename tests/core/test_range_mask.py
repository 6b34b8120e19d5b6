"""What a RangeMask's constructors mean, and the ranges that it refuses."""

import pickle

import pytest
import torch

import anyattn as aa
from tests.trees import dense_mask


def shown(mask):
    return dense_mask(mask.starts, mask.ends, mask.starts.shape[1])[:, 0]


def test_blocks_are_causal_but_for_neighbours_with_one_id():
    ids = torch.tensor([[-1, 0, 0, -1, -1, 0, 1, 1], [2, 2, 2, -1, -1, -1, -1, -1]])
    expected = torch.ones(2, 8, 8, dtype=torch.bool).tril()
    expected[0, 1:3, 1:3] = expected[0, 6:, 6:] = expected[1, :3, :3] = True
    assert torch.equal(shown(aa.RangeMask.from_blocks(ids)), expected)
    assert torch.equal(shown(aa.RangeMask.from_blocks(ids[0].tolist())), expected[:1])


@pytest.mark.parametrize("length, block", [(6, 2), (7, 3), (4, 9), (0, 1)])
def test_block_diffusion(length, block):
    own = torch.arange(length) // block
    same, earlier = own[:, None] == own, own[:, None] > own
    expected = torch.cat([torch.cat([same, earlier], 1), torch.cat([torch.zeros_like(same), same | earlier], 1)])
    assert torch.equal(shown(aa.RangeMask.block_diffusion(length, block))[0], expected)


def test_it_owns_its_values_and_pickles():
    starts, x = torch.tensor([[0], [1]], dtype=torch.int32), torch.randn(1, 2, 1, 8)
    mask = aa.RangeMask(starts, [[2], [2]])
    starts.zero_(), mask.starts.zero_()
    for one in (mask, pickle.loads(pickle.dumps(mask)), mask.to("cpu")):
        torch.testing.assert_close(aa.attention(x, x, x, mask=one), aa.attention(x, x, x, causal=True))


@pytest.mark.parametrize(
    "starts, ends, error, message",
    [
        ([[-1], [0]], [[2], [2]], ValueError, "start at 0 or later"),
        ([[2], [0]], [[1], [2]], ValueError, "never fall"),
        ([[0], [0]], [[2], [3]], ValueError, "within 2 queries"),
        ([[0], [0]], [[2], [2**32 + 1]], ValueError, "end within"),
        ([[0.0], [0.0]], [[2], [2]], TypeError, "integers"),
        ([[0, 0, 0]] * 2, [[2, 2, 2]] * 2, ValueError, "1 or 2"),
        ([[0]], [[2]], ValueError, "2 keys"),
        ([[[0], [0]]] * 3, [[[2], [2]]] * 3, ValueError, "batch"),
    ],
)
def test_bad_ranges(starts, ends, error, message):
    x = torch.randn(2, 2, 1, 8)
    with pytest.raises(error, match=message):
        aa.attention(x, x, x, mask=aa.RangeMask(starts, ends))


def test_a_tree_or_a_cache_takes_none():
    mask, x = aa.RangeMask.from_blocks([-1, -1]), torch.randn(2, 1, 8)
    with pytest.raises(ValueError, match="tree"):
        aa.attention(x, x, x, packing=aa.Packing.from_tree([1, 1], [-1, 0]), causal=True, mask=mask)
    with pytest.raises(ValueError, match="cache"):
        aa.attention(x[None], x[None], x[None], kv_packing=aa.Packing.from_cache([2]), mask=mask)
