"""The LoRA kernels against plain matrix multiplications."""

import pytest
import torch

from baton.engine.kernels.interface import LoRASegment, LoRAUpdate
from tests.gpu.conftest import DEVICE, ON_GPU

DTYPE = torch.bfloat16 if ON_GPU else torch.float16
DEPTH, COLUMNS = (4096, 6144) if ON_GPU else (300, 200)


def update(rank, columns, first_column):
    down, up = torch.randn(rank, DEPTH) / DEPTH**0.5, torch.randn(columns, rank) / rank**0.5
    return LoRAUpdate(down.to(DTYPE), up.to(DTYPE), 0.3 + rank / 40, first_column)


@pytest.mark.parametrize("rows", [45, 600] if ON_GPU else [45])
def test_each_row_gets_the_update_of_its_own_adapter(rows):
    """Ranks are below, at and above a chunk's. Updates start within a tile of columns, and one site has none."""
    from baton.engine.kernels.gpu.lora import GpuAdapter, LoRABatch

    torch.manual_seed(0)
    first = [[update(4, 70, 0), update(16, COLUMNS - 120, 120)], [], [update(1, COLUMNS, 0)]]
    second = [[update(70, 100, 90)], [update(8, COLUMNS, 0)], []]
    spans = [(1, 2, first), (2, 21, second), (25, rows - 1, first)]
    device, x = torch.device(DEVICE), torch.randn(rows, DEPTH).to(DTYPE)
    runs = [LoRASegment(start, end, GpuAdapter(sites, DTYPE, device)) for start, end, sites in spans]
    batch = LoRABatch(device, rows)
    batch.plan(runs)
    for site in range(3):
        before = torch.randn(rows, COLUMNS).to(DTYPE)
        expected, out = before.float(), before.to(device, copy=True)
        for start, end, sites in spans:
            for down, up, scale, column in sites[site]:
                added = scale * x[start:end].float() @ down.float().T @ up.float().T
                expected[start:end, column : column + len(up)] += added
        batch.add_updates(out, x.to(device), site, max(run.adapter.width for run in runs))
        torch.testing.assert_close(out.float().cpu(), expected, atol=8 * torch.finfo(DTYPE).eps, rtol=0.01)
        assert torch.equal(out[[0, 21, 24, rows - 1]].cpu(), before[[0, 21, 24, rows - 1]])
