"""FlashInfer's documented behaviour, in torch, for a machine with no GPU.

Attention is computed from the page tables alone. Its known traps are assertions here.
"""

from itertools import pairwise

import torch

from tests.gpu.stand_ins.cuda import launch


class _Wrapper:
    _is_copying_a_plan = False

    def _plan(self, rows, starts, pages, last_lengths, *options):
        assert not self._is_copying_a_plan, "a plan overwrote the pinned buffer of one that was still being copied"
        self._is_copying_a_plan = True
        launch(self._adopt, rows, starts, pages, last_lengths, *options)

    def _adopt(self, rows, starts, pages, last_lengths, sizes, causal, window_left, dtypes):
        assert {each.dtype for each in (rows, starts, pages, last_lengths)} == {torch.int32}
        assert len(rows) == len(starts) == len(last_lengths) + 1
        assert (rows[0], starts[0], starts[-1]) == (0, 0, len(pages))
        assert 1 <= last_lengths.min() <= last_lengths.max() <= sizes[3]
        assert sizes[2] in (64, 128, 256)
        self._tables = rows.tolist(), starts.tolist(), pages, last_lengths.tolist()
        self._options = sizes, causal, window_left, dtypes
        self._is_copying_a_plan = False

    def _run(self, queries, cache, out, k_scale, v_scale):
        (rows, starts, pages, last_lengths), results = self._tables, []
        (heads, kv_heads, head_size, page_size), causal, window_left, dtypes = self._options
        assert (queries.dtype, cache[0].dtype) == dtypes
        assert queries.shape == out.shape == (rows[-1], heads, head_size)
        assert cache[0].shape[1:] == (page_size, kv_heads, head_size)
        assert cache[0].stride() == cache[1].stride()
        assert out.is_contiguous()
        for (first, end), (low, high), last in zip(pairwise(rows), pairwise(starts), last_lengths, strict=True):
            length = (high - low - 1) * page_size + last
            keys, values = (
                scale * half[pages[low:high]].flatten(0, 1)[:length].float().repeat_interleave(heads // kv_heads, 1)
                for half, scale in zip(cache, (k_scale, v_scale), strict=True)
            )
            scores = torch.einsum("qhd,khd->hqk", queries[first:end].float(), keys) / head_size**0.5
            ahead = torch.arange(length) - torch.arange(length - (end - first), length)[:, None]
            hidden = (causal & (ahead > 0)) | ((window_left >= 0) & (-ahead > window_left))
            results.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values))
        out.copy_(torch.cat(results))


class BatchPrefillWithPagedKVCacheWrapper(_Wrapper):
    def __init__(self, float_workspace_buffer, kv_layout, backend):
        assert kv_layout == "NHD"
        self.backend = backend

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
        q_data_type=torch.float16,
        kv_data_type=None,
    ):
        assert self.backend == "fa2" or kv_data_type == q_data_type, "FA3 takes FP8 KV only with FP8 queries"
        tables = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        sizes = num_qo_heads, num_kv_heads, head_dim_qk, page_size
        self._plan(*tables, sizes, causal, window_left, (q_data_type, kv_data_type or q_data_type))

    def run(self, q, paged_kv_cache, out, k_scale, v_scale):
        launch(self._run, q, paged_kv_cache, out, k_scale, v_scale)


class BatchDecodeWithPagedKVCacheWrapper(_Wrapper):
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
        q_data_type=torch.float16,
        kv_data_type=None,
    ):
        assert self._tensor_cores or num_qo_heads // num_kv_heads in (1, 2, 3, 4, 6, 8)
        tables = indptr, indices, last_page_len
        if self._fixed:
            assert len(indptr) == len(self._fixed[0]) == len(self._fixed[2]) + 1
            tables = [buffer[: len(table)].copy_(table) for buffer, table in zip(self._fixed, tables, strict=True)]
        rows, sizes = torch.arange(len(indptr), dtype=torch.int32), (num_qo_heads, num_kv_heads, head_dim, page_size)
        self._plan(rows, *tables, sizes, False, window_left, (q_data_type, kv_data_type or q_data_type))

    def run(self, q, paged_kv_cache, out, k_scale, v_scale):
        launch(self._run, q, paged_kv_cache, out, k_scale, v_scale)
