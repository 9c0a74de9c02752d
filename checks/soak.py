"""100,000 mixed calls from four threads and streams, beside a kernel that holds half of the SMs.

Fails on a hang, a changed bit, or growth of memory.
"""

import faulthandler
import os
import random
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

import torch_ext as tx
from torch_ext._ops.edges import scatter_reduce, take_rows

THREADS = 4
ROUNDS = 5
CALLS = 100_000
PATIENCE_SECONDS = 120
Call = Callable[[], Tensor]


def make_calls() -> list[Call]:
    def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device="cuda")

    x, w, deep, odd = normal(1536, 512), normal(2048, 512), normal(48, 32768), normal(301, 203)
    wide, gate, rows = normal(520, 264, dtype=torch.float32), normal(), normal(60000, 8)
    tall = normal(4096, 512)
    bounds = torch.randint(60000, (3000,), device="cuda").sort().values

    def weight_gradient() -> Tensor:
        weight = w.detach().requires_grad_()
        y = tx.linear(x[:300], weight, alpha=gate, activation="silu")
        return torch.autograd.grad(y, weight, y)[0]

    labels = torch.randint(2048, (1536,), device="cuda")

    def through_blocks() -> Tensor:
        weight = (w / 32).requires_grad_()
        loss = tx.linear_cross_entropy(tx.mlp(x, weight, weight.T, gate=weight), weight, labels)
        return torch.autograd.grad(loss, weight)[0]

    def through_fp8() -> Tensor:
        weight = (w / 32).requires_grad_()
        y = tx.linear(tx.mlp(x, weight, weight.T, precision="fp8"), weight, precision="fp8")
        return torch.autograd.grad(y, weight, y)[0]

    def through_normed_fp8() -> Tensor:
        weight, options = (w / 32).requires_grad_(), {"eps": 1e-5, "precision": "fp8"}
        (y,) = torch.ops.torch_ext._normed_mlp(x, weight, weight.T, gate=weight, **options)
        return torch.autograd.grad(y, weight, y)[0]

    def through_rows_and_adapter() -> Tensor:
        a, b, scale = inputs = [(t / 32).requires_grad_() for t in (w[:16], w[:, :16], w[0])]
        y = tx.linear(tx.rotary(tx.rms_norm(x, scale), x[0], x[1]), w, lora=(a, b, 0.5))
        return torch.cat([t.flatten() for t in torch.autograd.grad(y, inputs, y)])

    group_bounds = torch.randint(1536, (9,), device="cuda").sort().values

    def through_groups() -> Tensor:
        inputs = x.detach().requires_grad_(), w.view(8, 256, 512).mT.requires_grad_()
        y = tx.grouped_gemm(*inputs, offsets=group_bounds, alpha=gate, activation="silu")
        return torch.cat([t.flatten() for t in torch.autograd.grad(y, inputs, y)])

    expert_ids = torch.randint(-1, 8, (1536, 2), device="cuda")

    def through_experts() -> Tensor:
        up = (w / 32).view(8, 256, 512)
        inputs = [
            t.detach().requires_grad_() for t in (x, x[:, :2], up, up[:, :128].mT.contiguous())
        ]
        y = tx.moe(inputs[0], expert_ids, *inputs[1:])
        return torch.cat([t.flatten() for t in torch.autograd.grad(y, inputs, y)])

    sources, targets = (torch.rand(2, 60000, device="cuda") ** 4 * 300).long()

    def through_edges(op: str, is_new: bool) -> Tensor:
        """The threads share the sorts of one graph, and each copy of it is another graph."""
        nodes, weights = (t.detach().requires_grad_() for t in (x[:300, :16], rows[:, 0]))
        index, ids = (sources.clone(), targets.clone()) if is_new else (sources, targets)
        y = scatter_reduce(nodes, op, ids, 300, index=index, weights=weights, empty_value=0)
        y = take_rows(y, index)
        return torch.cat([t.flatten() for t in torch.autograd.grad(y, (nodes, weights), y)])

    return [
        through_blocks,
        through_fp8,
        through_normed_fp8,
        through_rows_and_adapter,
        through_groups,
        through_experts,
        lambda: through_edges("mean", is_new=False),
        lambda: through_edges("max", is_new=True),
        lambda: tx.segment_reduce(odd, offsets=bounds, index=sources),
        lambda: tx.linear(x, w, w[:, 0], activation="gelu"),
        lambda: tx.linear(x[:3], w),
        lambda: tx.linear(tall, w),
        lambda: tx.gemm(deep, deep.T),
        lambda: tx.gemm(deep[:5, 1:], deep[:, 1:].T),
        lambda: tx.matmul(rows.view(-1, 4, 4), rows.view(-1, 4, 4)),
        lambda: tx.gemm(odd.T, odd, alpha=gate),
        lambda: tx.gemm(wide.T, wide, wide[:264], beta=gate),
        weight_gradient,
        lambda: tx.splitk_reduce(x),
        lambda: tx.reduce(rows, "logsumexp"),
        lambda: tx.segment_reduce(rows, "argmax", offsets=bounds),
        lambda: tx.segment_softmax(rows, offsets=bounds),
        lambda: tx.segment_softmax(x, offsets=group_bounds // 3, dim=1),
    ]


def hold_sms(stop: threading.Event) -> None:
    """Each of these products is one tile, which keeps an SM for milliseconds."""
    count = torch.cuda.get_device_properties().multi_processor_count // 2
    with torch.cuda.stream(torch.cuda.Stream()):
        row = torch.ones(16, 1 << 21, dtype=torch.bfloat16, device="cuda").expand(count, -1, -1)
        out = row.new_empty(count, 16, 16)
        while not stop.is_set():
            for _ in range(4):
                tx.gemm(row, row.mT, split_k=1, out=out)
            torch.cuda.current_stream().synchronize()


def memory() -> tuple[int, int]:
    """Bytes in use on the device, and resident on the host."""
    # How many sorts are kept, and so what the allocator reserves, depends on the threads' timing.
    tx.empty_cache()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return torch.cuda.memory_stats()["requested_bytes.all.current"], pages * os.sysconf(
        "SC_PAGE_SIZE"
    )


def main() -> None:
    torch.manual_seed(0)
    calls = [(call, call()) for call in make_calls()]
    streams = [torch.cuda.Stream() for _ in range(THREADS)]
    torch.cuda.synchronize()

    def count_changed(index: int) -> int:
        with torch.cuda.stream(streams[index % THREADS]):
            changed = torch.zeros((), dtype=torch.long, device="cuda")
            for call, expected in random.Random(index).choices(calls, k=CALLS // ROUNDS // THREADS):
                changed += (call() != expected).any()
            return int(changed)

    stop, changed, usage = threading.Event(), 0, []
    with ThreadPoolExecutor(THREADS + 1) as pool:
        holder = pool.submit(hold_sms, stop)
        try:
            for first in range(0, ROUNDS * THREADS, THREADS):
                faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
                changed += sum(pool.map(count_changed, range(first, first + THREADS)))
                usage.append(memory())
        finally:
            stop.set()
        holder.result()
    # The first round fills the host's pools, and makes each stream's counters.
    device, host = (last - first for first, last in zip(usage[0], usage[-1], strict=True))
    print(f"{CALLS} calls, {changed} changed; growth: device {device} B, host {host} B")
    sys.exit(1 if changed or device > 0 or host > 4 << 20 else 0)


if __name__ == "__main__":
    main()
