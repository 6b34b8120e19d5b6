"""Which kernels run each pass of a call, as measured on an H100. A pass takes the first row of its table that suits."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from anyattn.core.call import Attended, Call, Gradients
from anyattn.kernels import portable
from anyattn.kernels.hopper import heuristics, launchers, materialized
from anyattn.kernels.hopper.arguments import Sizes
from anyattn.kernels.hopper.short import biases
from anyattn.kernels.hopper.short import launchers as short
from anyattn.kernels.plan import plan_of

_SHORT_FORWARD_KEYS, _SHORT_BACKWARD_KEYS = 2048, 1280  # with more, the larger tiles of the long kernels win
_GROUPED_KEYS = 512  # one short program takes all of a tile's heads, and with more keys it would end late
_MOST_ORDERED_BIAS_KEYS = 512
_SHORT_BAND = 256  # keys beside the diagonal, of which a block of queries meets at most four tiles
_MATERIALIZED_MEAN = 512  # tokens in a packed sequence; shorter ones would leave most of each slab empty
_OTHER_LENGTHS = 128, 2**14  # one on each side of every threshold


class _Row(NamedTuple):
    launcher: Callable[..., Any]
    serves: Callable[[Call], bool] = lambda call: True
    wins: Callable[[Call, Sizes], bool] = lambda call, sizes: True  # it reads lengths only from the sizes


def _has_few_keys_forward(call: Call, sizes: Sizes) -> bool:
    return call.packing is not None or min(sizes.k_len, sizes.left + sizes.right) <= _SHORT_FORWARD_KEYS


def _fills_its_blocks(call: Call, sizes: Sizes) -> bool:
    """Blocks of 128 keys are mostly waste in a narrow window, which at head size 64 outweighs their speed."""
    return heuristics.padded_sizes(call)[0] > 64 or not heuristics.is_narrow(sizes)


def _is_bound_by_softmax(call: Call) -> bool:
    """Two programs to an SM then hide more of it than two warpgroups that wait for each other."""
    return call.dropout > 0 or call.alibi_slopes is not None or call.q.shape[-1] <= 32


def _has_few_keys_backward(call: Call, sizes: Sizes) -> bool:
    """Causality or padding leaves about half."""
    most = _SHORT_BACKWARD_KEYS * (1 if call.right is None and call.mask is None and call.bias is None else 2)
    return _is_bound_by_softmax(call) or sizes.k_len <= (most if sizes.group == 1 else _GROUPED_KEYS)


def _is_ungrouped_packing(call: Call, sizes: Sizes) -> bool:
    return call.packing is not None and sizes.group == 1


def _is_windowed(call: Call, sizes: Sizes) -> bool:
    return sizes.left + sizes.right <= _SHORT_BAND and (call.packing is not None or sizes.k_len > 2 * _SHORT_BAND)


def _expects_short_sequences(call: Call, sizes: Sizes) -> bool:
    """Causal ones are expected to be long, but then the portable kernels too beat the long ones at softmax."""
    return _is_bound_by_softmax(call) or (call.left is None and call.right is None)


def _needs_many_parts(call: Call, sizes: Sizes) -> bool:
    """In a fixed order, every two sequences have their own parts of a bias's gradient, which grow with its area."""
    return call.bias_grad and not biases.is_own(call) and call.deterministic and sizes.k_len > _MOST_ORDERED_BIAS_KEYS


def _fills_its_slabs(call: Call, sizes: Sizes) -> bool:
    return call.packing is None or call.deterministic or sizes.k_len >= _MATERIALIZED_MEAN * sizes.sequences


def _portable_forward(call: Call, sizes: Sizes) -> Attended:
    return portable.forward(call)


def _portable_backward(call: Call, sizes: Sizes, *given: Any) -> Gradients:
    return portable.backward(call, *given)


_FORWARD = (
    _Row(materialized.forward, materialized.serves, _fills_its_slabs),
    _Row(short.forward, short.serves, _has_few_keys_forward),
    _Row(launchers.forward, launchers.serves, _fills_its_blocks),
    _Row(short.forward, short.serves),
    _Row(_portable_forward),
)
_BACKWARD = (
    _Row(materialized.backward, materialized.serves, _fills_its_slabs),
    _Row(_portable_backward, wins=_needs_many_parts),
    _Row(short.windowed_backward, short.serves_any_length, _is_windowed),
    _Row(short.dense_backward, short.serves_dense, _has_few_keys_backward),
    _Row(short.self_packed_backward, short.serves_any_length, _is_ungrouped_packing),
    _Row(short.packed_backward, short.serves_packed, _expects_short_sequences),
    _Row(launchers.backward, launchers.serves),
    _Row(short.dense_backward, short.serves_dense),
    _Row(_portable_backward),
)


def _launch(table: tuple[_Row, ...], call: Call, *given: Any) -> Any:
    """The first call of a class also compiles the kernels that other lengths would get."""

    def choose(sizes: Sizes) -> Callable[..., Any]:
        return next(row.launcher for row in table if row.serves(call) and row.wins(call, sizes))

    sizes, plan = heuristics.measure(call), plan_of(call.q)
    chosen = choose(sizes)
    if plan.rehearses:
        for other in dict.fromkeys(choose(sizes._replace(sequences=1, k_len=length)) for length in _OTHER_LENGTHS):
            if other is not chosen:
                plan.rehearse(other, call, sizes, *given)
    return chosen(call, sizes, *given)


def forward(call: Call) -> Attended:
    return _launch(_FORWARD, call)


def backward(call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    return _launch(_BACKWARD, call, attended, grad_out, grad_lse)
