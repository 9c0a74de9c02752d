"""convert on models that another library has already spread over two ranks."""

import importlib.util
import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import torch_ext as tx
from tests.helpers import models
from tests.helpers.products import count_products
from torch_ext._layers import precision

# Its head divides between two ranks.
llama = models.causal("Llama", vocab_size=102, attention_bias=True)
phi3 = models.causal("Phi3", vocab_size=102)
# Transformers cannot zero a padding row of a partitioned table.
mixture = models.causal(
    "Mixtral",
    vocab_size=102,
    pad_token_id=None,
    num_local_experts=2,
    hidden_size=64,
    intermediate_size=64,
)
ZERO_3 = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}


def local(tensors):
    return {name: x.to_local() if isinstance(x, DTensor) else x for name, x in tensors.items()}


def tensor_parallel(family, folder):
    stock, tokens = models.build(family, "cpu"), models.tokens("cpu")
    if dist.get_rank() == 0:
        stock.save_pretrained(folder)
    dist.barrier()
    options = {"distributed_config": DistributedConfig(tp_size=2)}
    ours, split = (type(stock).from_pretrained(folder, **options).train() for _ in range(2))
    assert isinstance(ours.model.layers[0].self_attn.o_proj.weight, DTensor)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with count_products() as products:
            actual = models.loss_and_gradients(tx.nn.convert(ours, fuse_loss=True), tokens)
    assert sum("lm_head has a wrapped" in str(each.message) for each in caught) == 1
    assert products.count == 3 * models.count_layers(stock)
    assert products.mixtures == (2 if family is mixture else 0)
    expected = models.loss_and_gradients(split, tokens)
    torch.testing.assert_close(local(actual), local(expected))
    for change, count in [(tx.nn.convert, models.count_layers(stock)), (tx.nn.revert, 0)]:
        with torch.no_grad(), count_products() as products:
            logits = change(ours)(tokens).logits
        assert products.count == count
        torch.testing.assert_close(logits, stock(tokens).logits)


def verdicts(model):
    modules = (module for module in model.modules() if precision.VERDICT in vars(module))
    return [vars(module)[precision.VERDICT] for module in modules]


def fp8_goes_by_the_whole_weights(partitioned):
    # Between the sizes of these models' layers.
    precision.MIN_WIDTH = 17
    for family in (models.llama, models.gpt2, mixture):
        expected = verdicts(tx.nn.convert(family(), precision="fp8"))
        assert {None, precision.OUTPUT_LAYER} <= set(expected)
        assert verdicts(tx.nn.convert(partitioned(family), precision="fp8")) == expected


def flattened(family):
    return FullyShardedDataParallel(family(), use_orig_params=True, device_id=torch.device("cpu"))


def fp8_inside_a_flat_parameter():
    """convert sees no FSDP wrapper here, so the layers' own sizes count."""
    expected = verdicts(tx.nn.convert(models.llama().model, precision="fp8"))
    assert verdicts(tx.nn.convert(flattened(models.llama).model, precision="fp8")) == expected


def under_zero_init(family):
    import deepspeed

    # It would compile collectives of its own for minutes, which gloo's can replace.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    with deepspeed.zero.Init(config_dict_or_path=ZERO_3, dtype=torch.float32):
        model = family()
    assert not any(parameter.numel() for parameter in model.parameters())
    return model


def fp8_runs_under_zero_3_and_the_loss_says_why_not():
    import deepspeed

    model = tx.nn.convert(under_zero_init(models.llama), fuse_loss=True, precision="fp8")
    engine, tokens = deepspeed.initialize(model=model, config=ZERO_3)[0], models.tokens("cpu")
    warns = pytest.warns(UserWarning, match="lm_head is partitioned by DeepSpeed's ZeRO-3")
    with warns, count_products() as products:
        assert engine(tokens, labels=tokens).logits is not None
    assert products.scaled == verdicts(model).count(None) == 6


def with_pytorchs_own(folder):
    tensor_parallel(llama, folder / "llama")
    tensor_parallel(phi3, folder / "phi3")
    tensor_parallel(mixture, folder / "mixture")
    fp8_goes_by_the_whole_weights(flattened)
    fp8_inside_a_flat_parameter()


def with_deepspeed(folder):
    fp8_goes_by_the_whole_weights(under_zero_init)
    fp8_runs_under_zero_3_and_the_loss_says_why_not()


def worker(rank, checks, folder):
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({key: str(value) for key, value in places.items()}, DS_ACCELERATOR="cpu")
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), 2, rank)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    checks(folder)
    dist.destroy_process_group()


@pytest.mark.parametrize("checks", [with_pytorchs_own, with_deepspeed])
def test_on_two_ranks_of_the_cpu(checks, tmp_path, monkeypatch):
    if checks is with_deepspeed and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(worker, (checks, tmp_path), nprocs=2)
