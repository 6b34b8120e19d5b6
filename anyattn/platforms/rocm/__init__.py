"""AMD GPUs under a ROCm build of torch."""

from types import MappingProxyType

import torch

from anyattn.platforms import amd


class Rocm(amd.Amd):
    name = "rocm"
    backend_names = ("triton", "flash2", "torch_flash", "efficient", "flex", "reference")
    # Without it, torch's own attention takes memory quadratic in length on most Radeon chips.
    variables = MappingProxyType({"TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1"})
    patches = (amd.DEVICE_PROPERTIES,)

    def missing(self) -> str | None:
        # Under ZLUDA a CUDA build has its HIP version set too.
        if torch.version.hip is None or torch.version.cuda is not None:
            return f"torch {torch.__version__} is not a ROCm build"
        return self._no_device()

    def absent(self) -> str | None:
        if reason := self.missing():
            return reason
        torch.cuda.init()
        return None


platform = Rocm()
pad, unpad, sdpa = platform.pad, platform.unpad, platform.sdpa
