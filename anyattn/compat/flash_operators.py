"""The names of torch's flash attention operators, and of the dispatch keys under which a device's kernels go."""

import torch

FORWARD, BACKWARD = "_flash_attention_forward", "_flash_attention_backward"


def dispatch_key(device_type: str) -> str:
    return torch._C._dispatch_key_for_device(device_type)
