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
from anyattn.cli.bench.problem import Contender, Layout, Problem, heads_first, unchanged
from anyattn.cli.bench.workloads import BLOCK, Workload


class Peer(NamedTuple):
    build: Callable[[Problem], Contender]
    devices: tuple[str, ...]
    layouts: tuple[str, ...]
    options: tuple[str, ...] = ()  # those of OPTIONS that it takes
    distribution: str = "torch"

    def serves(self, workload: Workload, device: torch.device) -> bool:
        takes = all(option in self.options for option in OPTIONS if getattr(workload, option))
        return takes and workload.layout in self.layouts and device.type in self.devices and self.installed()

    def installed(self) -> bool:
        return any(importlib.metadata.distributions(name=self.distribution))


def through_sdpa(problem: Problem, sdpa: Callable[..., Tensor]) -> Contender:
    """A function with `F.scaled_dot_product_attention`'s signature, on a batch that is not ragged."""
    workload = problem.workload
    mask = None if workload.layout == "dense" else problem.mask()
    options = {"is_causal": workload.causal and mask is None, "enable_gqa": workload.heads != workload.kv_heads}
    return Contender(lambda q, k, v, given=mask: sdpa(q, k, v, given, **options), heads_first, heads_first)


def _torch_kernel(backend: SDPBackend, problem: Problem) -> Contender:
    def sdpa(*inputs: Any, **options: Any) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*inputs, **options)

    return through_sdpa(problem, sdpa)


def _as_sequences(problem: Problem) -> tuple[list[int], Layout, Layout]:
    """Lengths, arrange and restore for separate sequences `[T, H, D]`: each response repeats its prompt."""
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
    if not workload.ragged:
        return _torch_kernel(SDPBackend.FLASH_ATTENTION, problem)
    lengths, arrange, restore = _as_sequences(problem)
    offsets = problem.offsets(lengths)
    arguments = offsets, offsets, max(lengths), max(lengths), workload.dropout, workload.causal, False
    window = {"window_size_left": workload.window - 1, "window_size_right": 0} if workload.window else {}
    operator = torch.ops.aten._flash_attention_forward
    return Contender(lambda q, k, v: operator(q, k, v, *arguments, **window)[0], arrange, restore)


def flash_package(module_name: str, problem: Problem) -> Contender:
    workload, module = problem.workload, importlib.import_module(module_name)
    given = {"dropout_p": workload.dropout, "softcap": workload.softcap, "deterministic": workload.deterministic}
    options: dict[str, Any] = {"causal": workload.causal} | {name: value for name, value in given.items() if value}
    if workload.window:
        options["window_size"] = workload.window - 1, 0
    function = module.flash_attn_func
    arrange: Layout = unchanged
    restore: Layout = unchanged
    if workload.ragged:
        lengths, arrange, restore = _as_sequences(problem)
        function, offsets = module.flash_attn_varlen_func, problem.offsets(lengths)
        options.update(cu_seqlens_q=offsets, cu_seqlens_k=offsets, max_seqlen_q=max(lengths), max_seqlen_k=max(lengths))

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        result = function(q, k, v, **options, **({} if sinks is None else {"learnable_sink": sinks.to(q.dtype)}))
        return result if isinstance(result, Tensor) else result[0]

    return Contender(attend, arrange, restore)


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
    plain = workload.window or workload.softcap or workload.sinks
    masks = {length: causal_mask(length, workload.window, problem.device) for length in lengths if plain}

    def one(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        if plain:
            return formula(q, k, v, masks[q.shape[2]], sinks=sinks, softcap=workload.softcap)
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


def _flex(problem: Problem) -> Contender:
    from torch.nn.attention.flex_attention import flex_attention

    workload, blocks = problem.workload, flex_block_mask(problem)
    softcap, has_bias, has_sinks = workload.softcap, workload.bias, workload.sinks
    grouped = workload.heads != workload.kv_heads

    def attend(q: Tensor, k: Tensor, v: Tensor, *learned: Tensor) -> Tensor:
        def modify(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            score = softcap * torch.tanh(score / softcap) if softcap else score
            return score + learned[0][head, query, key] if has_bias else score

        if not has_sinks:
            return flex_attention(q, k, v, modify, blocks, enable_gqa=grouped)
        out, lse = flex_attention(q, k, v, modify, blocks, enable_gqa=grouped, return_lse=True)
        return (out * torch.sigmoid(lse - learned[0][:, None])[..., None]).to(q.dtype)

    torch._dynamo.config.cache_size_limit = 256  # each workload is one more compilation of the same function
    compiled = torch.compile(attend, fullgraph=True, dynamic=False)
    if has_bias:
        return Contender(lambda q, k, v, bias: compiled(q, k, v, bias.squeeze(0)), heads_first, heads_first)
    return Contender(compiled, heads_first, heads_first)


OPTIONS = ("window", "softcap", "sinks", "bias", "dropout", "deterministic")
_BATCHED, _RAGGED, _STRUCTURED = ("dense", "masked"), ("packed", "grouped"), ("neighborhood", "blocks")
_FLASH = ("cuda",), ("dense", *_RAGGED)
_FLASH_OPTIONS = ("window", "softcap", "deterministic")

# fmt: off
PEERS = {
    "flex": Peer(_flex, ("cuda",), _BATCHED + _RAGGED + _STRUCTURED, (*_FLASH_OPTIONS, "sinks", "bias")),
    "fa4": Peer(functools.partial(flash_package, "flash_attn.cute"), *_FLASH, (*_FLASH_OPTIONS, "sinks"),
                "flash-attn-4"),
    "fa3": Peer(functools.partial(flash_package, "flash_attn_interface"), *_FLASH, _FLASH_OPTIONS, "flash-attn-3"),
    "fa2": Peer(functools.partial(flash_package, "flash_attn"), *_FLASH, (*_FLASH_OPTIONS, "dropout"), "flash-attn"),
    "torch-fa2": Peer(_torch_flash, *_FLASH, ("window", "dropout")),
    "cudnn": Peer(functools.partial(_torch_kernel, SDPBackend.CUDNN_ATTENTION), ("cuda",), _BATCHED),
    "sdpa": Peer(lambda problem: through_sdpa(problem, F.scaled_dot_product_attention), ("cuda", "npu", "cpu"),
                 _BATCHED, ("bias",)),
    "masked": Peer(lambda problem: through_sdpa(problem, F.scaled_dot_product_attention), ("npu", "cpu"), _STRUCTURED),
    "padded": Peer(_padded, ("npu", "cpu"), _RAGGED, ("dropout", "deterministic")),
    "loop": Peer(_loop, ("npu", "cpu"), _RAGGED, (*_FLASH_OPTIONS, "sinks", "dropout")),
}
# fmt: on


def serving(names: Collection[str], workload: Workload, device: torch.device) -> list[str]:
    """Those of the named peers that are installed and take this workload."""
    return [name for name, peer in PEERS.items() if name in names and peer.serves(workload, device)]
