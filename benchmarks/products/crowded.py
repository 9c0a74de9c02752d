"""Products beside a kernel that holds some SMs, as NCCL does in a DDP or FSDP step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.harness import native
from benchmarks.harness.timing import Case, Families
from benchmarks.products.gemm import Shape, product_case

SOURCE = Path(__file__).with_suffix(".cu")
HELD_SMS = 16
SHAPES: list[Shape] = [(8192, 6144, 4096, "nt"), (4096, 14336, 8192, "tn"), (8192, 3072, 768, "nt")]


@contextmanager
def sms_held(side: torch.cuda.Stream, is_released: Tensor) -> Iterator[None]:
    main = torch.cuda.current_stream()
    is_released.zero_()
    side.wait_stream(main)
    native.call(SOURCE, "hold_sms", side.cuda_stream, HELD_SMS, is_released)
    torch.cuda._sleep(400_000)  # Until it has its SMs.
    yield
    is_released.fill_(1)
    main.wait_stream(side)


def crowded() -> Iterator[Case]:
    torch.cuda._sleep(1)  # Loading a kernel would wait for the holder.
    flag = torch.ones((), dtype=torch.int32, device="cuda")
    load = partial(sms_held, torch.cuda.Stream(), flag)
    return (replace(product_case(shape), load=load, calls=10) for shape in SHAPES)


FAMILIES: Families = {"crowded": crowded}
