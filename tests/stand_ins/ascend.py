"""torch-npu's fused attention and its gradient, on CPU tensors. Beyond the manual's limits they raise."""

import contextlib
from types import SimpleNamespace

import torch

from tests.stand_ins import maths

_BAND = "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0"
_SEQUENCES = (
    "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, "
    'bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None'
)
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
# Those of torch-npu 2.13.0. Where that is installed, its own are used, and a test compares the two.
SCHEMAS = {
    "npu_fusion_attention": (
        f"(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, {_MASKS}, float scale=1., "
        f"float keep_prob=1., {_BAND}, {_SEQUENCES}, Tensor? dropout_mask=None, int seed=0, int offset=0)"
        " -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
    ),
    "npu_fusion_attention_grad": (
        f"(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, {_MASKS}, "
        "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None, "
        f"float scale_value=1., float keep_prob=1., {_BAND}, int seed=0, int offset=0, int numels=0, {_SEQUENCES})"
        " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
}
_COMPRESSED = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
calls = []


def _check(a):
    q, k, v = a.query, a.key, a.value
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert a.pse is None and a.padding_mask is None and a.prefix is None and a.sink is None and not a.softmax_layout
    assert k.shape == v.shape and 1 <= q.shape[-1] == k.shape[-1] <= 512
    assert a.head_num == q.shape[-2] <= 256 and a.head_num % k.shape[-2] == 0
    assert 1 <= q.shape[-3] <= 2**20 and 1 <= k.shape[-3] <= 2**20 and 0 < a.keep_prob <= 1
    assert q.dim() == {"BSND": 4, "TND": 3}[a.input_layout]
    if q.dim() == 3:
        assert 1 <= len(a.actual_seq_qlen) == len(a.actual_seq_kvlen) <= 1024
        assert (a.actual_seq_qlen[-1], a.actual_seq_kvlen[-1]) == (len(q), len(k)) and a.actual_seq_qlen[0] > 0
    if a.atten_mask is None:
        return
    assert a.atten_mask.dtype in (torch.bool, torch.uint8)
    if a.sparse_mode >= 2:
        assert a.sparse_mode <= 4 and torch.equal(a.atten_mask.view(torch.int64), _COMPRESSED.view(torch.int64))
    else:
        (batch, rows, heads, _), keys = q.shape, k.shape[1]
        assert a.atten_mask.shape in [(*lead, rows, keys) for lead in ((), (1, 1), (batch, 1), (batch, heads))]
        assert a.pre_tockens == a.next_tockens == 2147483647


def _sequences(a, seed):
    """Each one's indices, the keys that its queries see, and what dropout keeps."""
    _check(a)
    for number, (rows, keys) in enumerate(maths.sequences(a.query, a.key, a.actual_seq_qlen, a.actual_seq_kvlen)):
        lengths = len(a.query[rows]), len(a.key[keys])
        if a.atten_mask is None:  # whatever the mode
            visible = maths.band(*lengths, None, None)
        elif a.sparse_mode < 2:
            visible = ~a.atten_mask.bool().expand(len(a.query), a.head_num, *lengths)[number]
        elif a.sparse_mode < 4:
            visible = maths.band(*lengths, None, 0, top_left=a.sparse_mode == 2)
        else:
            visible = maths.band(*lengths, a.pre_tockens, a.next_tockens)
        assert visible.any(-1).all() or (a.inner_precise == 2 and a.input_layout != "TND"), "a whole row is hidden"
        yield rows, keys, visible, maths.kept(seed, number, (a.head_num, *lengths), a.keep_prob)


def _statistic(a, blocks):
    """Packed, each sequence's `[H, length]` block follows the last, although the shape says `[T, H]`."""
    whole = torch.stack(blocks) if a.input_layout != "TND" else torch.cat([x.flatten() for x in blocks])
    whole = whole if a.input_layout != "TND" else whole.view(a.query.shape[:2])
    return whole[..., None].repeat_interleave(8, -1)


def _forward(a):
    seed = maths.draw_seed() if a.keep_prob < 1 else 0
    out, peaks, totals = torch.full_like(a.query, torch.nan), [], []
    for rows, keys, visible, kept in _sequences(a, seed):
        out[rows], peak, total = maths.forward(a.query[rows], a.key[keys], a.value[keys], a.scale, visible, kept)
        peaks.append(peak)
        totals.append(total)
    return out, _statistic(a, peaks), _statistic(a, totals), out.new_empty(0), seed, seed % 7, seed % 11


def _backward(a):
    q, k, v = a.query, a.key, a.value
    shape = (*q.shape[:2], 8) if q.dim() == 3 else (len(q), a.head_num, q.shape[1], 8)
    assert all(x.shape == shape and x.dtype == torch.float32 for x in (a.softmax_max, a.softmax_sum))
    assert a.dy.shape == a.attention_in.shape == q.shape and a.dy.dtype == a.attention_in.dtype == q.dtype
    assert (a.offset, a.numels) == (a.seed % 7, a.seed % 11)
    assert q.dim() == 4 or a.sparse_mode != 4 or a.pre_tockens + a.next_tockens > 0, "CANN's tiling refuses it"
    a.deterministic = torch.are_deterministic_algorithms_enabled()
    lse = (a.softmax_max + a.softmax_sum.log()).mean(-1)
    dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))
    for rows, keys, visible, kept in _sequences(a, a.seed):
        given = a.attention_in[rows], a.dy[rows], lse[rows].reshape(a.head_num, -1)
        dq[rows], dk[keys], dv[keys] = maths.backward(q[rows], k[keys], v[keys], *given, a.scale_value, visible, kept)
    return dq, dk, dv, q.new_empty(0), q.new_empty(0)


def by_schema(operator, model, log):
    """A kernel that gives `model` every argument by name, with the schema's defaults."""
    arguments = operator.default._schema.arguments

    def kernel(*positional, **keywords):
        values = {one.name: one.default_value for one in arguments}
        log.append(SimpleNamespace(**values | dict(zip(values, positional)) | keywords))
        return model(log[-1])

    return kernel


@contextlib.contextmanager
def operators():
    library = torch.library.Library("npu", "FRAGMENT")
    for (name, schema), model in zip(SCHEMAS.items(), (_forward, _backward)):
        if not hasattr(torch.ops.npu, name):
            library.define(name + schema)
        library.impl(name, by_schema(getattr(torch.ops.npu, name), model, calls), "CPU")
    try:
        yield
    finally:
        calls.clear()
        library._destroy()
