"""The steps suite: whole training steps of transformers models on padded batches, in wall time."""

import contextlib
import dataclasses
import functools
import gc
import importlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyattn.cli.bench import timing
from anyattn.cli.bench.check import TOLERANCE, relative_error, require_close
from anyattn.cli.bench.rows import OURS, Row
from anyattn.cli.bench.steps import flattened
from anyattn.cli.bench.steps.models import TRAININGS, Batch, Training

PADDED, FLATTENED, NO_LOGITS = "sdpa", "flattened", f"{OURS}-no-logits"
PEERS = PADDED, FLATTENED


def rows(seed: int, tokens: int | None, steps: int | None, peers: list[str]) -> list[Row]:
    contenders = OURS, NO_LOGITS, *(peer for peer in PEERS if peer in peers)
    trainings = [training.shrunk(tokens) if tokens else training for training in TRAININGS]
    return [StepRow(dataclasses.replace(one, steps=steps or one.steps), seed, contenders) for one in trainings]


@dataclass(frozen=True)
class StepRow:
    training: Training
    seed: int
    contenders: tuple[str, ...]
    counts_host = True

    @property
    def name(self) -> str:
        return self.training.name

    def check(self, contender: str, device: torch.device) -> dict[str, Any]:
        """The loss of random weights hardly depends on attention, so the layers' gradients are compared too."""
        exact, rounded = _references(self, device)
        results = rounded if contender == PADDED else self.first_step(contender, device, _dtype(device))
        for name, got, wanted, plain in zip(("the loss", "the gradient"), results, exact, rounded):
            require_close(name, got, wanted, 2 * relative_error(plain, wanted) + TOLERANCE[_dtype(device)] / 2)
        return {}

    def time(self, contender: str, device: torch.device) -> dict[str, Any]:
        """The batches are run twice: the first time fills torch's caches of shapes, and counts what compiles."""
        gc.collect()  # the contender before may have left its model in a cycle
        with self._prepared(self.training, contender, device) as (model, batches):
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
            clock = timing.wall_clock(device)

            def step(batch: Batch) -> float:
                start = clock()
                model(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                timing.synchronize(device)
                return 1e3 * (clock() - start)

            step(batches[0])
            with _compilations() as compiled:
                first_time = statistics.mean(map(step, batches[1:]))
            figures: dict[str, Any] = {"cold": first_time} | ({} if compiled is None else {"compiled": len(compiled)})

            def timed() -> None:
                figures["step"] = statistics.mean(map(step, batches))

            if not timing.keeps_peak_memory(device):
                timed()
            else:
                held = torch.get_device_module(device).memory_allocated() / 2**20
                figures["megabytes"] = held + timing.peak_megabytes(timed, device)
            return figures

    def first_step(self, contender: str, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The loss, and every gradient but the embeddings', of two of the layers without dropout."""
        thin = dataclasses.replace(self.training, layers=2, steps=1)
        with self._prepared(thin, contender, device) as (model, (batch,)):
            for weight in model.parameters():  # `model.to` would round the rotary frequencies too
                weight.data = weight.data.to(dtype)
            loss = model.eval()(**batch).loss
            leaves = [weight for name, weight in model.named_parameters() if ".layer" in name]
            grads = torch.autograd.grad(loss, leaves)
        return loss.detach().float().cpu(), torch.cat([grad.flatten() for grad in grads]).cpu().float()

    @contextlib.contextmanager
    def _prepared(self, training: Training, contender: str, device: torch.device) -> Iterator[tuple[Any, list[Batch]]]:
        model, batches = training.model(device, _dtype(device)), training.batches(self.seed)
        if contender == FLATTENED:
            flattened.switch(model)
            batches = list(map(flattened.collate, batches))
        batches = [{name: x.to(device) if isinstance(x, Tensor) else x for name, x in one.items()} for one in batches]
        with contextlib.ExitStack() as stack:
            if contender not in PEERS:
                shim = importlib.import_module("anyattn.shims.transformers")
                stack.enter_context(shim.unpad_model(model, logits=contender != NO_LOGITS))
            yield model, batches


def _dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


@functools.lru_cache(maxsize=1)
def _references(row: StepRow, device: torch.device) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The padded model's results in float32, and in the dtype that is timed."""
    results = {dtype: row.first_step(PADDED, device, dtype) for dtype in {torch.float32, _dtype(device)}}
    return results[torch.float32], results[_dtype(device)]


@contextlib.contextmanager
def _compilations() -> Iterator[list[Any] | None]:
    """The kernels that Triton compiles, or loads from its disk cache, inside. None without Triton 3.4 or later."""
    try:
        from triton import knobs
    except ImportError:
        yield None
        return
    kernels: list[Any] = []
    with knobs.compilation.scope():
        knobs.compilation.listener = lambda src, **_: kernels.append(src)
        yield kernels
