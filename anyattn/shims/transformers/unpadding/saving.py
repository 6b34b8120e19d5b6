"""Whether unpadding would shorten a step. It cannot while a GPU is waiting for the host."""

import functools

import torch

HOST_SECONDS_PER_MODULE = 1e-4  # forward and backward, as bert-base takes; most decoders take more
# What one SM sustains over a whole step in 16 bits, by compute capability. Other GPUs count as slower, so they unpad.
_FLOPS_PER_SM = {9: 3e12, 10: 6e12}
_OTHER_FLOPS_PER_SM = 1.2e12


def device_share(parameters: int, modules: int, tokens: int, dtype: torch.dtype, device: torch.device) -> float:
    """An estimate of a padded step's device time over its host time."""
    if device.type != "cuda":
        return float("inf")
    rate = _flops(device) / (1 if dtype.itemsize < 4 or torch.is_autocast_enabled("cuda") else 8)
    return 6 * parameters * tokens / rate / (modules * HOST_SECONDS_PER_MODULE)


@functools.cache
def _flops(device: torch.device) -> float:
    properties = torch.cuda.get_device_properties(device)
    per_sm = _FLOPS_PER_SM.get(properties.major if torch.version.hip is None else 0, _OTHER_FLOPS_PER_SM)
    return properties.multi_processor_count * per_sm


class Choice:
    """Padded and unpadded calls run different kernels, so a model changes over only for a large gain."""

    def __init__(self) -> None:
        self._made: set[bool] = set()

    def steps_aside(self, share: float) -> bool:
        limit = 0.0 if self._made == {False} else 2.0 if self._made == {True} else 1.0
        self._made.add(share < limit)
        return share < limit
