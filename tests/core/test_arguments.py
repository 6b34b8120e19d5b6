"""Bad arguments are errors that name their cause; untidy ones give the clean result."""

import numpy as np
import pytest
import torch

import anyattn as aa

Q, K = torch.randn(2, 5, 4, 8), torch.randn(2, 7, 2, 8)
PACKED = {"q": Q[0], "k": K[0, :5], "v": K[0, :5], "packing": aa.Packing.from_lengths([2, 3])}
HUGE = torch.zeros(1, 1, 1, 8).expand(1, 2**30 + 1, 1, 8)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"q": Q.numpy()}, TypeError, "must be tensors"),
        ({"k": K.half()}, TypeError, "one dtype"),
        ({"q": Q.long(), "k": K.long(), "v": K.long()}, TypeError, "one dtype"),
        ({"v": K.to("meta")}, ValueError, "one device"),
        ({"q": Q[0]}, ValueError, r"q must be \[B, S, H, D\]"),
        ({"v": K[:, :6]}, ValueError, "v must have k's shape"),
        ({"q": Q[..., :4]}, ValueError, "head size"),
        ({"q": Q[:, :, :3]}, ValueError, "heads must divide"),
        ({"q": Q[:1]}, ValueError, "batch size"),
        ({"q": HUGE, "k": HUGE, "v": HUGE}, ValueError, "limit"),
        ({"causal": "left"}, ValueError, "causal"),
        ({"window": 4}, TypeError, r"\(left, right\)"),
        ({"window": (-1, 0)}, ValueError, "None is unbounded"),
        ({"window": (1.5, 0)}, TypeError, "integer"),
        ({"scale": float("nan")}, ValueError, "scale"),
        ({"scale": torch.ones((), requires_grad=True)}, TypeError, "gradient"),
        ({"softcap": 0.0}, ValueError, "softcap"),
        ({"dropout": 1.5}, ValueError, "dropout"),
        ({"mask": torch.ones(5, 7)}, TypeError, "as bias"),
        ({"mask": torch.ones(2, 7).bool()}, ValueError, "mask must broadcast"),
        ({"mask": torch.ones(7, device="meta").bool()}, ValueError, "mask must be on q's device"),
        ({"bias": torch.ones(7).bool()}, TypeError, "floating"),
        ({"sinks": torch.ones(2)}, ValueError, r"sinks must be \[4\]"),
        ({"alibi_slopes": torch.ones(3, 4)}, ValueError, "alibi_slopes"),
        ({"block_mask": aa.BlockMask(torch.ones(1, 1, 1, 1).bool(), 4)}, ValueError, "grid"),
        ({"backend": "fastest"}, ValueError, "backend must be one of"),
        ({"packing": PACKED["packing"]}, ValueError, r"\[T, H, D\]"),
        ({"kv_packing": PACKED["packing"]}, ValueError, "needs a packing"),
        ({"kv_packing": aa.Packing.from_cache([7, 8])}, ValueError, "at most the cache's 7"),
        ({"kv_packing": aa.Packing.from_cache([7, 8], block_table=[[0, 9], [1, 2]])}, ValueError, "block_table"),
        ({**PACKED, "packing": [2, 3]}, TypeError, "Packing"),
        ({**PACKED, "packing": aa.Packing.from_lengths([2, 4])}, ValueError, "cu_seqlens ends at 6"),
        ({**PACKED, "kv_packing": aa.Packing.from_lengths([5])}, ValueError, "2 sequences"),
        ({**PACKED, "mask": torch.ones(5).bool()}, ValueError, "dense call"),
        ({**PACKED, "packing": aa.Packing.from_groups([2], [[3]])}, ValueError, "causal=True"),
    ],
)
def test_errors(changes, error, message):
    with pytest.raises(error, match=message):
        aa.attention(**{"q": Q, "k": K, "v": K, **changes})


@pytest.mark.parametrize(
    "untidy, clean",
    [
        ({"causal": " Top_Left "}, {"causal": "top_left"}),
        ({"causal": "top-left"}, {"causal": "top_left"}),
        ({"causal": np.True_}, {"causal": "bottom_right"}),
        ({"window": [np.int8(2), torch.tensor(1)]}, {"window": (2, 1)}),
        ({"window": torch.tensor([2, 1])}, {"window": (2, 1)}),
        ({"window": (10**20, None)}, {}),
        ({"scale": np.float32(0.5), "softcap": 3, "dropout": 0}, {"scale": 0.5, "softcap": 3.0}),
        ({"backend": " Reference"}, {"backend": "reference"}),
    ],
    ids=str,
)
def test_untidy_input(untidy, clean):
    torch.testing.assert_close(aa.attention(Q, K, K, **untidy), aa.attention(Q, K, K, **clean))
