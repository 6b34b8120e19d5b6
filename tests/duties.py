"""What each backend must serve. It is stated apart from the backends, so that a new refusal fails and does not skip."""

import torch

import anyattn as aa

_OPTIONS = ("window", "mask", "bias", "block_mask", "alibi_slopes", "softcap", "sinks", "dropout")
_CACHES = {"cache", "paged"}
_SCORES = {"mask", "bias", "block_mask", "alibi_slopes"}
_FUSED = {"float64", "scale <= 0", "ranges", *_CACHES}
_FLASH = {
    *(*_FUSED, *_SCORES, "float32", "head > 256", "top-left and not square"),
    *("deterministic", "a huge batch"),
}

# A backend may refuse a call that has one of these. It must serve every other, and one that is not listed serves all.
MAY_REFUSE = {
    "cpu": {"dropout unless packed", "scale <= 0"},
    "triton": {"float64", "bfloat16 on a CPU", "float32 head > 256"},
    "hopper": {*_CACHES, "float32", "float64", "scale <= 0", "head % 8", "learned bias at head > 64"},
    "flash2": {*_FLASH, "window and not square"},
    "flash3": {*_FLASH, "dropout"},
    "flash4": {*_FLASH, "dropout"},
    "torch_flash": {*_FLASH, "softcap", "window and not square", "window on ROCm", "causal and not square on ROCm"},
    "cudnn": {
        *(*_FUSED, *_SCORES, "float32", "packed", "window", "softcap", "dropout", "lse_grad", "deterministic"),
        *("head > 128", "causal and not square", "one token", "a huge batch"),
    },
    "efficient": {"float64", "scale <= 0", "softcap", "deterministic on ROCm", "a huge batch"},
    "npu": {*_FUSED, "bias", "block_mask", "alibi_slopes", "softcap", "top-left and not square", "packed diagonal"},
    "torch_sdpa": {"float64", "scale <= 0", "bias", "alibi_slopes", "softcap", "sinks", "dropout", "lse_grad"},
    "flex": {*_FUSED, "packed", "mask", "bias", "block_mask", "dropout", "head > 256"},
}


def must_serve(backend, q, k, v, **options):
    return not MAY_REFUSE.get(backend, set()) & _properties(q, k, v, options)


def _properties(q, k, v, options):
    is_ranges = isinstance(options.get("mask"), aa.RangeMask)
    given = {name for name in _OPTIONS if options.get(name) is not None and not (name == "mask" and is_ranges)}
    packing, keys = options.get("packing"), options.get("kv_packing") or options.get("packing")
    square = q.shape[1] == k.shape[1] if keys is None else keys is packing
    head, causal, rocm = max(q.shape[-1], v.shape[-1]), options.get("causal"), torch.version.hip is not None
    learned = "bias" in given and options["bias"].requires_grad
    holds = {
        "packed": packing is not None,
        "dropout unless packed": "dropout" in given and packing is None,
        "packed diagonal": packing is not None and _is_diagonal(options.get("window"), causal),
        "ranges": is_ranges or (keys is not None and keys.groups is not None),
        "cache": keys is not None and keys.starts is not None,
        "paged": keys is not None and keys.block_table is not None,
        "a huge batch": (len(q) if keys is None else keys.count) > 2**15,
        "one token": min(q.shape[-3], k.shape[-3]) < 2,
        "head % 8": q.shape[-1] % 8 or v.shape[-1] % 8,
        "head > 128": head > 128,
        "head > 256": head > 256,
        "float32 head > 256": q.dtype == torch.float32 and head > 256,
        "bfloat16 on a CPU": q.dtype == torch.bfloat16 and q.device.type == "cpu",
        "scale <= 0": options.get("scale") is not None and options["scale"] <= 0,
        "lse_grad": options.get("return_lse") and q.requires_grad,
        "deterministic": options.get("deterministic"),
        "learned bias at head > 64": learned and head > 64,
        "causal and not square": causal is True and not square,
        "top-left and not square": causal == "top_left" and not square,
        "window and not square": "window" in given and not causal and not square,
        "window on ROCm": rocm and "window" in given,
        "causal and not square on ROCm": rocm and (causal or "window" in given) and not square,
        "deterministic on ROCm": rocm and options.get("deterministic"),
    }
    return {str(q.dtype).removeprefix("torch."), *given, *(name for name, value in holds.items() if value)}


def _is_diagonal(window, causal):
    return window is not None and window[0] == 0 and (causal or window[1] == 0)
