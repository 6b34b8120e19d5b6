"""Lets a vendor's own dropout serve a compiled graph, on a GPU that our kernels do not run on.

A graph hands a backward only the tensors that it declared, and not the generator's state for each of the vendor's
launches. So the call gets a seed, and its backward runs the forward again from that seed. The seed is on the host,
where reading it costs no sync.
"""

import contextlib
import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor

from anyattn.backends.triton import backend as kernels
from anyattn.compat.modes import is_capturing
from anyattn.compat.scopes import constant_when_traced
from anyattn.core.dropout import noise_of


@constant_when_traced
def is_wanted(device: torch.device) -> bool:
    return device.type == "cuda" and not kernels.serves(device)


def draw(drawn: Tensor) -> tuple[Tensor, Tensor]:
    """The call's noise, and its seed. Both follow the device's generator, which checkpointing restores.

    `drawn` is noise from torch's own operator, without which the compiler would merge two draws. A captured graph
    would repeat its seed, so there it is 0, and the call has only its noise.
    """
    seed = 0
    if not is_capturing(drawn.device):
        state = _generator(drawn.device).get_state()
        seed = int.from_bytes(hashlib.sha256(bytes(state.tolist())).digest()[:7], "little") + 1
    return noise_of(len(drawn), drawn.device), torch.tensor(seed, device="cpu")


def fake_draw(drawn: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(drawn), torch.empty((), dtype=torch.int64, device="cpu")


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    generator = _generator(device)
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)


def _generator(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
