"""Launches every CUDA kernel of the library on small ragged inputs. The tests check the results."""

import torch

from checks.variants import layers, products, reductions
from torch_ext._ops.devices import can


def launch_all() -> None:
    products.products()
    products.light_products()
    products.segmented_products()
    products.grouped_products()
    products.fp8_products()
    # initcheck does not see TMA's stores, which later kernels of a block read. This mode fills new
    # tensors and products with NaN, and leaves it the other scratch memory to check.
    torch.use_deterministic_algorithms(True, warn_only=True)
    layers.blocks()
    layers.mixtures_of_experts()
    # Elsewhere they have no kernel of their own, and one other rounding moves a value by 6%.
    if can(torch.device("cuda", 0), "multiply"):
        layers.fp8_blocks()
    layers.heads()
    layers.adapters()
    torch.use_deterministic_algorithms(False)
    layers.row_kernels()
    reductions.dense_reductions()
    reductions.segmented_reductions()
    reductions.gathered_reductions()
    torch.cuda.synchronize()
