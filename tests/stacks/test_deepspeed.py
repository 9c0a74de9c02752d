"""DeepSpeed's ZeRO-2 and ZeRO-3 on two ranks: the stock model's values, in no more memory."""

import copy
import importlib.util
import os
import time
import warnings
from datetime import timedelta

import peft
import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ext as tx
from tests.helpers import mixtures, models
from tests.helpers.products import count_products

RANKS = 2


def config_for(stage):
    # No weight is too small to be partitioned, and none is gathered early or kept for later.
    limits = ["param_persistence_threshold", "prefetch_bucket_size", "max_reuse_distance"]
    zero = {"stage": stage, "reduce_bucket_size": 10_000} | {f"stage3_{k}": 0 for k in limits}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
    }


def engine_for(model, stage):
    import deepspeed

    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config_for(stage))[0]


def whole_weights(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def with_lora(device):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(models.build(models.llama, device), config)


def with_checkpoints(device):
    model = models.build(models.gemma2, device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


FAMILIES = {
    "llama": lambda device: models.build(models.llama, device),
    "gpt2": lambda device: models.build(models.gpt2, device),
    "mixtral": lambda device: mixtures.build(mixtures.mixtral, device),
    "lora": with_lora,
    "checkpoints": with_checkpoints,
}


def check_values(name, stage, device):
    """Against the stock model in one process, on both ranks' tokens."""
    stock, tokens = FAMILIES[name](device), models.tokens(device)
    engine = engine_for(tx.nn.convert(copy.deepcopy(stock), fuse_loss=True), stage)
    optimizer = torch.optim.SGD(stock.parameters(), lr=0.1)
    share = tokens.chunk(RANKS)[dist.get_rank()]
    with count_products() as products:
        for _ in range(3):
            engine.backward(engine(share, labels=share).loss)
            engine.step()
    for _ in range(3):
        models.loss_and_gradients(stock, tokens)
        optimizer.step()
    assert products.count > 0, name
    # ZeRO-3 gathers a weight in its own layer's hook, so those layers must be called.
    assert products.losses == (3 if stage == 2 else 0), name
    assert (products.mixtures > 0) == (name == "mixtral"), name
    torch.testing.assert_close(whole_weights(engine.module), dict(stock.named_parameters()))
    engine.destroy()


class Copies(TorchDispatchMode):
    """Follows the memory of gathered matrices, and that of their casts."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def note(self, tensor):
        self.sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.nbytes

    def note_weights(self, module, arguments):
        for weight in module.parameters(recurse=False):
            if weight.dim() > 1:
                self.note(weight)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_cast = function is torch.ops.aten._to_copy.default
        if is_cast and StorageWeakRef(args[0].untyped_storage()) in self.sizes:
            self.note(result)
        return result


def bytes_left_after_forward(model, device, autocast):
    engine, share, copies = engine_for(model, 3), models.tokens(device, 2), Copies()
    for module in model.modules():
        module.register_forward_pre_hook(copies.note_weights)
    with torch.autocast(device, torch.bfloat16, autocast), copies:
        loss = model(share, labels=share).loss
    assert sum(copies.sizes.values()) >= sum(4 * p.ds_numel for p in model.parameters()) / 2
    # gloo's own thread lets go of the last gathered weight a moment after it is done.
    for _ in range(500):
        left = sum(size for memory, size in copies.sizes.items() if not memory.expired())
        if left == 0:
            break
        time.sleep(0.01)
    engine.backward(loss)
    engine.destroy()
    return left


def check_memory(name, device):
    """PyTorch keeps the cast weights of Conv1D layers and of experts."""
    for autocast in [False] if name in ("gpt2", "mixtral") else [False, True]:
        ours = tx.nn.convert(FAMILIES[name](device), fuse_loss=True)
        assert bytes_left_after_forward(ours, device, autocast) == 0, (name, autocast)


def worker(rank, device, store):
    os.environ.update(DS_ACCELERATOR=device, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(RANKS))
    import deepspeed

    # It would compile a library for the CPU's collectives, where gloo does as well.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    warnings.filterwarnings("ignore", ".*fuse_loss")
    backend = "nccl" if device == "cuda" else "gloo"
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), RANKS, rank)
    deepspeed.init_distributed(backend)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for name in FAMILIES:
        for stage in (2, 3):
            check_values(name, stage, device)
        check_memory(name, device)
    dist.destroy_process_group()


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_zero(device, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < RANKS:
        pytest.skip("NCCL takes one GPU for each rank")
    torch.multiprocessing.spawn(worker, (device, tmp_path / "store"), nprocs=RANKS)
