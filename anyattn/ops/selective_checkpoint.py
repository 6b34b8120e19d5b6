"""A selective-checkpoint policy that saves torch's attention operators saves ours, which runs in their place."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from anyattn.compat.interception import CHECKPOINT_MODES, TORCH_ATTENTION_OPERATORS

_RECOMPUTING = False, CheckpointPolicy.PREFER_RECOMPUTE


def register(operator: str, library: torch.library.Library) -> None:
    """`operator` takes q, k and v first."""
    for mode in CHECKPOINT_MODES:
        torch.library.register_torch_dispatch(operator, mode, _dispatch, lib=library)


def _dispatch(mode: Any, operator: Any, types: Any, arguments: Any, options: Any) -> Any:
    if hasattr(mode, "policy_fn"):  # newer releases of torch do not ask again when they recompute
        mode = copy.copy(mode)  # which shares its store of results
        mode.policy_fn = functools.partial(_verdict, mode.policy_fn)
    return mode.__torch_dispatch__(operator, types, arguments, options)


def _verdict(policy: Callable[..., Any], context: Any, operator: Any, *arguments: Any, **options: Any) -> Any:
    """The first that is not a policy's usual default, for our operator and then for each of torch's."""
    verdict = policy(context, operator, *arguments, **options)
    heads_first = [x.transpose(-3, -2) for x in arguments[:3]]
    for theirs in TORCH_ATTENTION_OPERATORS:
        if verdict not in _RECOMPUTING:
            break
        verdict = policy(context, theirs, *heads_first)
    return verdict
