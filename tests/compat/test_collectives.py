"""The collectives on one tensor, in a group of one rank."""

import torch
import torch.distributed as dist

from anyattn.compat.collectives import all_gather_single, reduce_scatter_single


def test_each_fills_its_first_argument_without_a_warning(recwarn):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for collective in (all_gather_single, reduce_scatter_single):
            collective(out := torch.zeros(3), torch.arange(3.0), group=dist.group.WORLD, async_op=True).wait()
            assert out.tolist() == [0, 1, 2]
    finally:
        dist.destroy_process_group()
    assert not recwarn.list
