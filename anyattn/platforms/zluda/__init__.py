"""AMD GPUs under a CUDA build of torch, through ZLUDA."""

from contextlib import ExitStack
from types import MappingProxyType

import torch

from anyattn.compat.devices import cudnn_enabled, enable_cudnn, static_launcher_setting
from anyattn.platforms import amd, libraries
from anyattn.platforms.gpu import is_zluda
from anyattn.platforms.patches import Patch, replace, switch
from anyattn.platforms.zluda import streams, triton_driver

_MIOPEN_NAMES = "MIOpen.dll", "libMIOpen.so.1", "libMIOpen.so"


def _has_cudnn() -> bool:
    """The nightly builds of ZLUDA 3 serve cuDNN through MIOpen, which their launchers load where it is installed."""
    is_nightly = getattr(libraries.loaded(*streams.DRIVER_NAMES), "zluda_get_nightly_flag", None)
    return is_nightly is not None and is_nightly() == 1 and libraries.loaded(*_MIOPEN_NAMES) is not None


def _disable_cudnn(undo: ExitStack) -> None:
    if not _has_cudnn():
        switch(undo, cudnn_enabled, enable_cudnn, False)
        switch(undo, torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp, False)


def _disable_fused_attention(undo: ExitStack) -> None:
    settings = torch.backends.cuda
    switch(undo, settings.flash_sdp_enabled, settings.enable_flash_sdp, False)
    switch(undo, settings.mem_efficient_sdp_enabled, settings.enable_mem_efficient_sdp, False)
    switch(undo, settings.math_sdp_enabled, settings.enable_math_sdp, True)


def _disable_static_launcher(undo: ExitStack) -> None:
    """The variable covers a later import. The default is changed because an assignment holds in one thread only."""
    if entry := static_launcher_setting():
        replace(undo, entry, "default", False)


class Zluda(amd.Amd):
    name = "zluda"
    communication_backend = "gloo"  # ZLUDA's NCCL is nearly all stubs
    backend_names = ("triton", "reference")
    variables = MappingProxyType(
        {"DISABLE_ADDMM_CUDA_LT": "1", "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0", "TRITON_DEFAULT_BACKEND": "amd"}
    )
    patches = (
        Patch("cuDNN", "switches off cuDNN, unless the build serves it through MIOpen", _disable_cudnn),
        Patch("fused attention", "switches off torch's flash and efficient attention", _disable_fused_attention),
        Patch("static launcher", "keeps Inductor from launching AMD code through CUDA", _disable_static_launcher),
        amd.DEVICE_PROPERTIES,
        streams.HIP_STREAMS,
        triton_driver.HIP_VERSION,
        triton_driver.AMD_DRIVER,
    )

    def absent(self) -> str | None:
        return self.missing() or (None if is_zluda() else "the device's name does not end in [ZLUDA]")


platform = Zluda()
pad, unpad, sdpa = platform.pad, platform.unpad, platform.sdpa
