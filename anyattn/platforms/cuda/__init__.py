"""NVIDIA GPUs."""

import torch

from anyattn.platforms.base import Platform


class Cuda(Platform):
    name = device_type = "cuda"
    backend_names = (
        *("hopper", "triton", "flash4", "flash3", "flash2", "cudnn", "torch_flash", "efficient"),
        *("natten", "flex", "sage", "reference"),
    )

    def absent(self) -> str | None:
        if torch.version.cuda is None:
            return "this torch is not a CUDA build"
        return None if torch.cuda.device_count() else "no CUDA device is visible"


platform = Cuda()
