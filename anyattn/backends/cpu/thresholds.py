"""Where one path of the `cpu` backend overtakes another. The defaults were fitted on a Zen 5; `anyattn tune` measures.

Work is counted as `cut.work` counts it.
"""

import functools
from typing import NamedTuple

import torch

from anyattn.core import profile

_CPU = torch.device("cpu")


class Thresholds(NamedTuple):
    onednn: float | None = None  # 1 if its products beat torch's own, else 0; by default the processor's make decides
    onednn_work: float = 2**24  # multiplications in a piece's largest tile, for each thread
    onednn_threads: float = 2  # oneDNN takes one head at a time, which threads share badly
    bfloat16_keys: float = 512  # from here the processor's bfloat16 products beat widening to float32
    long_causal: float = 1536  # from this length the operator's own causal blocks waste less than strips do
    strip_elements: float = 20_000  # of q in a causal sequence that repays strips
    cutting_work: float = 2**23  # in an average causal sequence of a packed call that repays pieces
    folding_work: float = 2**20  # from which grouped heads run faster as rows of their key head
    part_work: float = 3 * 2**18  # what the several calls for one short sequence cost


def thresholds() -> Thresholds:
    return _of(profile.active(_CPU))


@functools.lru_cache(1)
def _of(measured: profile.Profile) -> Thresholds:
    return Thresholds(**{name: value for name, value in measured.thresholds.items() if name in Thresholds._fields})
