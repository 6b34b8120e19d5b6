"""AMD GPUs under a CUDA build of torch, through ZLUDA."""

import sys
from contextlib import ExitStack
from types import MappingProxyType

import torch

from anyattn.platforms import amd
from anyattn.platforms.gpu import is_zluda
from anyattn.platforms.patches import Patch, replace, switch
from anyattn.platforms.zluda import streams, triton_driver


def _disable_cudnn(undo: ExitStack) -> None:
    switch(undo, torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled, False)


def _disable_fused_attention(undo: ExitStack) -> None:
    settings = torch.backends.cuda
    switch(undo, settings.flash_sdp_enabled, settings.enable_flash_sdp, False)
    switch(undo, settings.mem_efficient_sdp_enabled, settings.enable_mem_efficient_sdp, False)
    switch(undo, settings.cudnn_sdp_enabled, settings.enable_cudnn_sdp, False)
    switch(undo, settings.math_sdp_enabled, settings.enable_math_sdp, True)


def _disable_static_launcher(undo: ExitStack) -> None:
    """The variable covers a later import. The default is changed because an assignment holds in one thread only."""
    config = sys.modules.get("torch._inductor.config")
    if entry := getattr(config, "_config", {}).get("use_static_cuda_launcher"):
        replace(undo, entry, "default", False)


class Zluda(amd.Amd):
    name = "zluda"
    communication_backend = "gloo"  # ZLUDA's NCCL is nearly all stubs
    backend_names = ("triton", "reference")
    variables = MappingProxyType(
        {"DISABLE_ADDMM_CUDA_LT": "1", "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0", "TRITON_DEFAULT_BACKEND": "amd"}
    )
    patches = (
        Patch("cuDNN", "switches off cuDNN, which ZLUDA lacks", _disable_cudnn),
        Patch("fused attention", "leaves torch's attention only its math route", _disable_fused_attention),
        Patch("static launcher", "keeps Inductor from launching AMD code through CUDA", _disable_static_launcher),
        amd.DEVICE_PROPERTIES,
        streams.HIP_STREAMS,
        triton_driver.HIP_VERSION,
        triton_driver.AMD_DRIVER,
    )

    def absent(self) -> str | None:
        return self.missing() or (None if is_zluda() else "the device's name does not end in [ZLUDA]")


platform = Zluda()
