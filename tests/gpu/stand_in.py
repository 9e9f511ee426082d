"""FlashInfer's documented behaviour, in torch, for a machine with no GPU.

Attention is computed from the page tables alone. `CALLS` records how each function was called, so
that the calls can be checked against the real package. Its known traps are assertions here.
"""

from functools import wraps
from inspect import signature
from itertools import pairwise

import torch
from torch.nn import functional

CALLS = set()


def _recorded(function):
    @wraps(function)
    def record(*arguments, **named):
        positional = tuple(signature(function).parameters)[: len(arguments)]
        CALLS.add((function.__qualname__, positional, tuple(named)))
        return function(*arguments, **named)

    return record


@_recorded
def rmsnorm(input, weight, eps, out=None):
    assert input.dtype == weight.dtype != torch.float32
    assert input.ndim in (2, 3)
    assert len(input)
    result = functional.rms_norm(input.float(), weight.shape, weight.float(), eps).to(input.dtype)
    return result if out is None else out.copy_(result)


@_recorded
def silu_and_mul(input):
    assert input.is_contiguous()
    gate, up = input.float().chunk(2, dim=-1)
    return (functional.silu(gate) * up).to(input.dtype)


@_recorded
def apply_rope_with_cos_sin_cache_inplace(positions, query, key, head_size, cos_sin_cache):
    assert cos_sin_cache.dtype == torch.float32
    turns = torch.complex(*cos_sin_cache[positions].chunk(2, dim=-1))[:, None]
    for x in (query, key):
        heads = x.view(len(x), -1, head_size)
        turned = torch.complex(*heads.float().chunk(2, dim=-1)) * turns
        heads.copy_(torch.cat([turned.real, turned.imag], dim=-1))


class _Wrapper:
    def _plan(self, rows, starts, pages, last_lengths, sizes, causal, window_left, logits_soft_cap, dtypes):
        assert {each.dtype for each in (rows, starts, pages, last_lengths)} == {torch.int32}
        assert len(rows) == len(starts) == len(last_lengths) + 1
        assert starts[-1] == len(pages)
        assert 1 <= last_lengths.min() <= last_lengths.max() <= sizes[3]
        assert sizes[2] in (64, 128, 256)
        self._tables = rows.tolist(), starts.tolist(), pages, last_lengths.tolist()
        self._options = sizes, causal, window_left, logits_soft_cap, dtypes

    def _run(self, queries, cache):
        (rows, starts, pages, last_lengths), results = self._tables, []
        (heads, kv_heads, head_size, page_size), causal, window_left, cap, dtypes = self._options
        assert (queries.dtype, cache[0].dtype) == dtypes
        assert queries.shape == (rows[-1], heads, head_size)
        assert cache[0].shape[1:] == (page_size, kv_heads, head_size)
        assert cache[0].stride() == cache[1].stride()
        for (first, end), (low, high), last in zip(pairwise(rows), pairwise(starts), last_lengths, strict=True):
            length = (high - low - 1) * page_size + last
            keys, values = (
                half[pages[low:high]].flatten(0, 1)[:length].float().repeat_interleave(heads // kv_heads, 1)
                for half in cache
            )
            scores = torch.einsum("qhd,khd->hqk", queries[first:end].float(), keys) / head_size**0.5
            scores = cap * (scores / cap).tanh() if cap else scores
            ahead = torch.arange(length) - torch.arange(length - (end - first), length)[:, None]
            hidden = (causal & (ahead > 0)) | ((window_left >= 0) & (-ahead > window_left))
            results.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values))
        return torch.cat(results).to(queries.dtype)


class BatchPrefillWithPagedKVCacheWrapper(_Wrapper):
    @_recorded
    def __init__(self, float_workspace_buffer, kv_layout, backend):
        assert kv_layout == "NHD"

    @_recorded
    def plan(
        self,
        qo_indptr,
        paged_kv_indptr,
        paged_kv_indices,
        paged_kv_last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim_qk,
        page_size,
        causal=False,
        window_left=-1,
        logits_soft_cap=None,
        q_data_type=torch.float16,
        kv_data_type=None,
    ):
        tables = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        sizes = num_qo_heads, num_kv_heads, head_dim_qk, page_size
        self._plan(*tables, sizes, causal, window_left, logits_soft_cap, (q_data_type, kv_data_type or q_data_type))

    @_recorded
    def run(self, q, paged_kv_cache):
        return self._run(q, paged_kv_cache)


class BatchDecodeWithPagedKVCacheWrapper(_Wrapper):
    @_recorded
    def __init__(
        self,
        float_workspace_buffer,
        kv_layout,
        backend,
        use_cuda_graph=False,
        use_tensor_cores=False,
        paged_kv_indptr_buffer=None,
        paged_kv_indices_buffer=None,
        paged_kv_last_page_len_buffer=None,
    ):
        assert kv_layout == "NHD"
        self._tensor_cores = use_tensor_cores
        self._fixed = use_cuda_graph and (
            paged_kv_indptr_buffer,
            paged_kv_indices_buffer,
            paged_kv_last_page_len_buffer,
        )

    @_recorded
    def plan(
        self,
        indptr,
        indices,
        last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim,
        page_size,
        window_left=-1,
        logits_soft_cap=None,
        q_data_type=torch.float16,
        kv_data_type=None,
    ):
        assert self._tensor_cores or num_qo_heads // num_kv_heads in (1, 2, 3, 4, 6, 8)
        tables = indptr, indices, last_page_len
        if self._fixed:
            assert len(indptr) == len(self._fixed[0]) == len(self._fixed[2]) + 1
            tables = [buffer[: len(table)].copy_(table) for buffer, table in zip(self._fixed, tables, strict=True)]
        rows, sizes = torch.arange(len(indptr), dtype=torch.int32), (num_qo_heads, num_kv_heads, head_dim, page_size)
        self._plan(
            rows, *tables, sizes, False, window_left, logits_soft_cap, (q_data_type, kv_data_type or q_data_type)
        )

    @_recorded
    def run(self, q, paged_kv_cache):
        return self._run(q, paged_kv_cache)
