"""Examining a model must not trip a device's assertion. The meta device, like a GPU, raises nothing for a bad index."""

import pytest
import torch
import torch.nn.functional as F

from anyattn.shims.transformers import unpad_model
from anyattn.shims.transformers.unpadding.indices import CheckedIndices
from tests.shims.transformers.models import pair

USES = {
    "brackets": lambda table, index: table[:, index],
    "assignment": lambda table, index: table.__setitem__(index, 1.0),
    "embedding": lambda table, index: F.embedding(index, table),
    "index_select": lambda table, index: table.index_select(0, index=index),
    "index_add_": lambda table, index: table.index_add_(0, index, table[:2].clone()),
    "gather": lambda table, index: table.gather(1, index[None]),
    "scatter": lambda table, index: table.scatter(1, index[None], 1.0),
    "cross_entropy": lambda table, index: F.cross_entropy(table[:2], index),
}


@pytest.mark.parametrize("name", USES)
def test_an_index_out_of_range_is_an_exception(name):
    with CheckedIndices(), pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
        USES[name](torch.empty(5, 5, device="meta"), torch.tensor([0, 5]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_an_operation_takes_effect_once(dtype):
    counts = torch.zeros(3, dtype=dtype)
    with CheckedIndices():
        counts.index_add_(0, torch.tensor([2, 2, 0]), torch.ones(3, dtype=dtype))
    assert counts.tolist() == [1, 0, 2]


def test_a_model_that_indexes_past_the_made_up_batch_stays_padded():
    def look_up(module, args):
        torch.empty(5, device="meta")[torch.tensor([args[0].shape[1]])]

    model = pair("llama")[0]
    model.model.norm.register_forward_pre_hook(look_up)
    handle = unpad_model(model)
    assert not handle.unpadded and "out of bounds" in str(handle)
