"""Range masks and trees on the Gluon kernels, and what they keep of a mask."""

import functools

import pytest

from tests import harness
from tests.backends import test_ranges as ranges
from tests.harness import DEVICE
from tests.kernels.test_variants import check_what_a_mask_keeps

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("seed, size", [(0, 128), (1, 64), (2, 256), (3, 80)])
def test_dense_ranges(seed, size):
    ranges.check_dense_ranges("hopper", DEVICE, seed, size)


@pytest.mark.parametrize("seed, size", [(0, 128), (1, 64), (3, 256), (4, 128)])
def test_packed_ranges(seed, size):
    ranges.check_packed_ranges("hopper", DEVICE, seed, size)


@pytest.mark.parametrize("seed, size, window", [(0, 128, None), (1, 64, None), (2, 128, (90, 0)), (3, 256, (200, 0))])
def test_trees(seed, size, window):
    ranges.check_tree("hopper", DEVICE, seed, size, window=window)


def test_a_deterministic_tree_adds_in_order():
    ranges.check_tree("hopper", DEVICE, 0, 128, deterministic=True)


@pytest.mark.parametrize("packed, size", [(False, 64), (True, 64), (True, 256)])
def test_hidden_nan_reaches_nothing(packed, size):
    ranges.check_hidden_nan("hopper", DEVICE, packed, size)


def test_what_a_mask_keeps():
    check_what_a_mask_keeps(functools.partial(harness.attend, "hopper"), DEVICE)
