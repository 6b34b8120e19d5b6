"""What a user would call otherwise. Each peer gets its best layout, and its masks are built outside the timing."""

import functools
import importlib
import importlib.metadata
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from anyattn.cli.bench.check import formula
from anyattn.cli.bench.problem import Contender, Layout, Problem, alibi_bias, band_rule, heads_first, unchanged
from anyattn.cli.bench.workloads import BLOCK, Workload
from anyattn.compat.operators import flash_forward
from anyattn.compat.scopes import allow_recompiles


class Peer(NamedTuple):
    build: Callable[[Problem], Contender]
    devices: tuple[str, ...]  # "cuda", or "other" for every other type
    layouts: tuple[str, ...]
    options: tuple[str, ...] = ()  # those of OPTIONS that it takes
    distribution: str = "torch"
    fits: Callable[[Workload], bool] = lambda workload: True  # its limits on head size and dtype

    def serves(self, workload: Workload, device: torch.device) -> bool:
        takes = self.fits(workload) and all(option in self.options for option in OPTIONS if getattr(workload, option))
        kind = "cuda" if device.type == "cuda" else "other"
        return takes and workload.layout in self.layouts and kind in self.devices and self.installed()

    def installed(self) -> bool:
        return any(importlib.metadata.distributions(name=self.distribution))


def through_sdpa(problem: Problem, sdpa: Callable[..., Tensor]) -> Contender:
    """A function with `F.scaled_dot_product_attention`'s signature, on a batch that is not ragged."""
    workload = problem.workload
    mask = None if workload.layout == "dense" else problem.mask()
    options = {"is_causal": workload.causal and mask is None, "enable_gqa": workload.heads != workload.kv_heads}
    if mask is not None and (workload.additive or workload.bias):
        mask = problem.q.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(problem.dtype).min)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        given = mask if bias is None else bias if mask is None else bias + mask
        return sdpa(q, k, v, given, workload.dropout, **options)

    return Contender(attend, heads_first, heads_first)


def _torch_kernel(backend: SDPBackend, problem: Problem) -> Contender:
    def sdpa(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Tensor:
        if backend == SDPBackend.EFFICIENT_ATTENTION and options.pop("enable_gqa"):  # which that kernel lacks
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, *rest, **options)

    return through_sdpa(problem, sdpa)


def _as_sequences(problem: Problem) -> tuple[list[int], Layout, Layout]:
    """Lengths, arrange and restore for separate sequences `[T, H, D]`: each response repeats its prompt."""
    if not problem.workload.ragged:
        return problem.lengths, unchanged, unchanged
    if problem.workload.layout != "grouped":
        return problem.lengths, lambda x: x[0], lambda x: x[None]
    parts, step = problem.arange(problem.q_length).split(problem.lengths), problem.workload.group + 1
    sequences = [torch.cat([parts[i - i % step], parts[i]]) for i in range(len(parts)) if i % step]
    tokens = torch.cat(sequences)
    first = tokens.new_zeros(problem.q_length)
    first.scatter_reduce_(0, tokens, problem.arange(len(tokens)), "amin", include_self=False)
    return [len(one) for one in sequences], lambda x: x[0, tokens], lambda x: x[None, first]


def _torch_flash(problem: Problem) -> Contender:
    workload = problem.workload
    if not workload.ragged and not workload.window:
        return _with_wide_values(problem, _torch_kernel(SDPBackend.FLASH_ATTENTION, problem))
    lengths, arrange, restore = _as_sequences(problem)
    offsets = problem.offsets(lengths) if workload.ragged else None
    arguments = offsets, offsets, max(lengths), max(lengths), workload.dropout, workload.causal, False
    window = dict(zip(("window_size_left", "window_size_right"), workload.sides or ()))
    operator = flash_forward
    contender = Contender(lambda q, k, v: operator(q, k, v, *arguments, **window)[0], arrange, restore)
    return _with_wide_values(problem, contender)


def _with_wide_values(problem: Problem, contender: Contender) -> Contender:
    """FlashAttention-2 has one head size, so models pad narrower values."""
    if not (size := problem.workload.value_dim):
        return contender
    padding = 0, problem.workload.head_dim - size
    return contender._replace(attend=lambda q, k, v: contender.attend(q, k, F.pad(v, padding))[..., :size])


def flash_package(module_name: str, problem: Problem) -> Contender:
    workload, module = problem.workload, importlib.import_module(module_name)
    given = {"dropout_p": workload.dropout, "softcap": workload.softcap, "deterministic": workload.deterministic}
    options: dict[str, Any] = {"causal": workload.causal} | {name: value for name, value in given.items() if value}
    if workload.window:
        options["window_size"] = workload.sides
    if workload.alibi:
        options["alibi_slopes"] = problem.slopes
    function = module.flash_attn_func
    lengths, arrange, restore = _as_sequences(problem)
    if workload.ragged:
        function, offsets = module.flash_attn_varlen_func, problem.offsets(lengths)
        options.update(cu_seqlens_q=offsets, cu_seqlens_k=offsets, max_seqlen_q=max(lengths), max_seqlen_k=max(lengths))

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        result = function(q, k, v, **options, **({} if sinks is None else {"learnable_sink": sinks.to(q.dtype)}))
        return result if isinstance(result, Tensor) else result[0]

    contender = Contender(attend, arrange, restore)
    return _with_wide_values(problem, contender) if module_name == "flash_attn" else contender


def _ffpa(backend: str, problem: Problem) -> Contender:
    function = functools.partial(importlib.import_module("ffpa_attn").ffpa_attn_func, backend=backend)
    return through_sdpa(problem, function)._replace(arrange=lambda x: heads_first(x).contiguous())


def causal_mask(length: int, window: int, device: torch.device) -> Tensor:
    """bool `[length, length]`: each query sees `window` keys, itself included; 0 is unlimited."""
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - (window or length))


def _padded(problem: Problem) -> Contender:
    """Right-padded, so causal attention needs no mask."""
    workload = problem.workload
    lengths, arrange, restore = _as_sequences(problem)
    real = problem.arange(max(lengths)) < torch.tensor(lengths, device=problem.device)[:, None]
    mask = None if workload.causal else real[:, None, None]
    options: dict[str, Any] = {"dropout_p": workload.dropout, "is_causal": workload.causal, "enable_gqa": True}
    return Contender(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask, **options),
        lambda x: heads_first(pad_sequence(list(arrange(x).split(lengths)), batch_first=True)),
        lambda x: restore(heads_first(x)[real]),
    )


def _loop(problem: Problem) -> Contender:
    """One call a sequence: torch's fused operator, or the masked formula for the options that it lacks."""
    workload = problem.workload
    lengths, arrange, restore = _as_sequences(problem)
    plain = workload.window or workload.softcap or workload.sinks or workload.alibi
    places = {length: (problem.arange(length)[:, None], problem.arange(length)) for length in lengths if plain}
    masks = {
        length: band_rule(workload)(*pair) for length, pair in places.items() if workload.causal or workload.window
    }
    slopes = None if problem.slopes is None else problem.slopes[:, None, None]
    biases = {length: alibi_bias(slopes, *pair) for length, pair in places.items() if slopes is not None}

    def one(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        if plain:
            return formula(q, k, v, masks.get(q.shape[2]), biases.get(q.shape[2]), sinks, workload.softcap)
        return F.scaled_dot_product_attention(q, k, v, None, workload.dropout, workload.causal, enable_gqa=True)

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        sequences = zip(*(heads_first(x[None]).split(lengths, 2) for x in (q, k, v)))
        return torch.cat([heads_first(one(q, k, v, sinks))[0] for q, k, v in sequences])

    return Contender(attend, arrange, restore)


def flex_block_mask(problem: Problem) -> Any:
    """What `create_block_mask` returns, built a few query blocks at a time so that it needs little memory."""
    from torch.nn.attention.flex_attention import BlockMask

    if (rule := problem.rule) is None:
        return None
    counts = []
    for queries in problem.arange(problem.q_length).split(8 * BLOCK):
        mask = problem.mask(queries[None])
        assert mask is not None
        mask = F.pad(mask.expand(-1, -1, len(queries), -1), (0, -problem.k_length % BLOCK, 0, -len(queries) % BLOCK))
        counts.append(mask.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK)).sum((3, 5), dtype=torch.int32))
    visible = torch.cat(counts, 2)
    arguments: list[Any] = []
    for kept in ((visible > 0) & (visible < BLOCK**2), visible == BLOCK**2):
        arguments += [kept.sum(-1).int(), kept.int().argsort(dim=-1, descending=True, stable=True).int().contiguous()]
    arguments += [BLOCK, lambda row, head, query, key: rule(row, query, key), (problem.q_length, problem.k_length)]
    return BlockMask.from_kv_blocks(*arguments)


def _flex(kernel_options: Any, problem: Problem) -> Contender:
    from torch.nn.attention.flex_attention import flex_attention

    workload, blocks = problem.workload, flex_block_mask(problem)
    softcap, has_bias, has_sinks = workload.softcap, workload.bias, workload.sinks
    slopes, grouped = problem.slopes, workload.heads != workload.kv_heads
    flex = functools.partial(flex_attention, block_mask=blocks, enable_gqa=grouped, kernel_options=kernel_options)

    def attend(q: Tensor, k: Tensor, v: Tensor, *learned: Tensor) -> Tensor:
        def modify(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            score = softcap * torch.tanh(score / softcap) if softcap else score
            score = score if slopes is None else score + alibi_bias(slopes[head], query, key)
            return score + learned[0][head, query, key] if has_bias else score

        if not has_sinks:
            return flex(q, k, v, modify)
        out, lse = flex(q, k, v, modify, return_lse=True)
        return (out * torch.sigmoid(lse - learned[0][:, None])[..., None]).to(q.dtype)

    allow_recompiles(256)  # each workload is one more compilation of the same function
    compiled = torch.compile(attend, fullgraph=True, dynamic=False)
    if has_bias:
        return Contender(lambda q, k, v, bias: compiled(q, k, v, bias.squeeze(0)), heads_first, heads_first)
    return Contender(compiled, heads_first, heads_first)


def _fits_flash(workload: Workload) -> bool:
    return workload.dtype != "float32" and workload.head_dim <= 256


def _fits_ffpa(workload: Workload) -> bool:
    """It hands smaller heads to torch."""
    return workload.dtype != "float32" and workload.head_dim > 256


def _sdpa(problem: Problem) -> Contender:
    return through_sdpa(problem, F.scaled_dot_product_attention)


OPTIONS = ("window", "softcap", "sinks", "bias", "alibi", "dropout", "deterministic")
_BATCHED, _RAGGED = ("dense", "masked", "padded"), ("packed", "grouped")
_STRUCTURED = "neighborhood", "blocks", "spans", "tree", "diffusion"
_FLASH = ("cuda",), ("dense", *_RAGGED)
_FLASH_OPTIONS = ("window", "softcap", "deterministic")

# fmt: off
PEERS = {
    "flex": Peer(functools.partial(_flex, None), ("cuda",), _BATCHED + _RAGGED + _STRUCTURED,
                 (*_FLASH_OPTIONS, "sinks", "bias", "alibi")),
    "flex-flash": Peer(functools.partial(_flex, {"BACKEND": "FLASH"}), ("cuda",), _BATCHED + _RAGGED + _STRUCTURED,
                       ("window", "softcap", "sinks", "alibi"), "flash-attn-4", _fits_flash),
    "fa4": Peer(functools.partial(flash_package, "flash_attn.cute"), *_FLASH, (*_FLASH_OPTIONS, "sinks"),
                "flash-attn-4", _fits_flash),
    "fa3": Peer(functools.partial(flash_package, "flash_attn_interface"), *_FLASH, _FLASH_OPTIONS, "flash-attn-3",
                _fits_flash),
    "fa2": Peer(functools.partial(flash_package, "flash_attn"), *_FLASH, (*_FLASH_OPTIONS, "dropout", "alibi"),
                "flash-attn", _fits_flash),
    "ffpa": Peer(functools.partial(_ffpa, "triton"), ("cuda",), _BATCHED, ("bias", "dropout"), "ffpa-attn", _fits_ffpa),
    "ffpa-cute": Peer(functools.partial(_ffpa, "cutedsl"), ("cuda",), ("dense",), (), "ffpa-attn", _fits_ffpa),
    "torch-fa2": Peer(_torch_flash, *_FLASH, ("window", "dropout"), fits=_fits_flash),
    "cudnn": Peer(functools.partial(_torch_kernel, SDPBackend.CUDNN_ATTENTION), ("cuda",), _BATCHED, ("dropout",),
                  fits=_fits_flash),
    "efficient": Peer(functools.partial(_torch_kernel, SDPBackend.EFFICIENT_ATTENTION), ("cuda",), _BATCHED,
                      ("bias", "dropout")),
    "sdpa": Peer(_sdpa, ("cuda", "other"), _BATCHED, ("bias", "dropout")),
    "masked": Peer(_sdpa, ("other",), _STRUCTURED),
    "padded": Peer(_padded, ("other",), _RAGGED, ("dropout", "deterministic")),
    "loop": Peer(_loop, ("other",), _RAGGED, (*_FLASH_OPTIONS, "sinks", "alibi", "dropout")),
}
# fmt: on


def serving(names: Collection[str], workload: Workload, device: torch.device) -> list[str]:
    """Those of the named peers that are installed and take this workload."""
    return [name for name, peer in PEERS.items() if name in names and peer.serves(workload, device)]
