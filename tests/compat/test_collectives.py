"""The collectives on one tensor, in a group of one rank."""

import warnings

import torch
import torch.distributed as dist

from anyattn.compat.collectives import all_gather_single, reduce_scatter_single
from tests.ranks import World


def run_each():
    warnings.simplefilter("error")
    for collective in (all_gather_single, reduce_scatter_single):
        collective(out := torch.zeros(3), torch.arange(3.0), group=dist.group.WORLD, async_op=True).wait()
        assert out.tolist() == [0, 1, 2]


def test_each_fills_its_first_argument_without_a_warning(tmp_path_factory):
    with World(1, tmp_path_factory) as world:
        world.run(run_each)
