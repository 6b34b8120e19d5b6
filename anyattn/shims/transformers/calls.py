"""What is known while a model's `forward` runs. It decides which mask is made; layers never depend on it."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from anyattn.shims.transformers.host import Host

NAME = "anyattn"

_Value = TypeVar("_Value")


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None
        self.probe: Any = None  # the stand-in for a `Pass` while `unpad_model` examines a model


running = _Running()


def cache_of(arguments: dict[str, Any]) -> Any:
    """Its name depends on the model and on the version of transformers."""
    caches = [arguments.get(name) for name in ("cache", "past_key_values", "cache_params")]
    return next((cache for cache in caches if cache is not None), None)


def once_in_a_step(build: Callable[[Host], _Value], *sources: Tensor) -> _Value:
    """What `build` derives from the tensors. Within a forward, every layer shares it."""
    call = None if torch.compiler.is_compiling() else running.call
    if call is None:
        return build(Host())
    if (key := tuple(map(id, sources))) not in call.step.built:
        call.step.built[key] = build(call.step.host), sources  # which keeps their ids taken
    return call.step.built[key][0]


class Step:
    """What the outermost call shares with the calls of the models within it.

    Attributes:
        has_positions: the caller gave position ids. Those that a model makes for itself mark no documents.
        has_offsets: the caller gave `packing` or `cu_seq_lens_q`.
        documents_used: what the caller said of documents has reached a mask or an attention call.
        watch: a `Watch`, on a model's first call of this kind.
        unpadding: a `Pass`, under `unpad_model`.
        host_bound: `unpad_model` has left it padded, since the device waits for the host.
    """

    def __init__(self, arguments: dict[str, Any], watch: Any = None) -> None:
        self.has_positions, self.documents_used = arguments.get("position_ids") is not None, False
        self.has_offsets = arguments.get("packing") is not None or arguments.get("cu_seq_lens_q") is not None
        self.host = Host()
        self.built: dict[tuple[int, ...], tuple[Any, Any]] = {}
        self.watch = watch
        self.unpadding: Any = None
        self.host_bound = False


class Call:
    """One `PreTrainedModel`'s forward, with its arguments by name."""

    def __init__(self, model: Any, arguments: dict[str, Any], step: Step) -> None:
        self.model, self.arguments, self.step = model, arguments, step
        self.batch: Any = None  # its `Batch`, under `unpad_model`
        self.packings: dict[Any, Any] = {}  # shared by its masks, such as a full and a sliding one

    @property
    def tokens(self) -> Tensor | None:
        """`[B, S, ...]`, or None for a vision or audio tower."""
        ids = self.arguments.get("input_ids")
        tokens = self.arguments.get("inputs_embeds") if ids is None else ids
        return tokens if isinstance(tokens, Tensor) and tokens.dim() >= 2 else None

    def reads_only_text(self) -> bool:
        """Whether the call brings nothing to cross-attend to."""
        others = [x for name, x in self.arguments.items() if name not in ("inputs_embeds", "attention_mask")]
        states = [x for x in others if isinstance(x, torch.Tensor) and x.dtype.is_floating_point and x.dim() > 1]
        return self.tokens is not None and not states
