"""DDP, FSDP2 and tensor parallelism, in real processes, against a run in one."""

import copy
import itertools
from datetime import timedelta
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_ext as tx
from tests.helpers import mixtures, models
from tests.helpers.products import count_products
from tests.helpers.support import assert_as_accurate
from torch_ext._layers import precision


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [whole(parameter) for parameter in model.parameters()]


def check_training(mesh, parallelize, splits_batch, is_fused=False):
    stock = nn.Sequential(nn.Linear(16, 26), nn.GELU(), nn.Linear(26, 16)).to(mesh.device_type)
    batch = torch.randn(4, 5, 16, device=mesh.device_type)
    model = parallelize(tx.nn.convert(copy.deepcopy(stock)))
    share = batch.chunk(mesh.size())[mesh.get_rank()] if splits_batch else batch
    with count_products() as products:
        actual = train(model, share)
    assert products.count > 0
    assert products.mlps == 3 * is_fused
    torch.testing.assert_close(actual, train(stock, batch))
    return model, batch


def ddp(mesh):
    check_training(mesh, nn.parallel.DistributedDataParallel, splits_batch=True, is_fused=True)


def fsdp(mesh):
    def shard(model):
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    check_training(mesh, shard, splits_batch=True)


def check_fsdp_with_checkpointing(mesh, initial, settings, units=lambda model: (), **counts):
    tokens = models.tokens(mesh.device_type)
    share = tokens.chunk(mesh.size())[mesh.get_rank()]

    def gradients(model, batch):
        model(batch, labels=batch).loss.backward()
        return {
            name: whole(grad) for name, grad in models.gradients(model).items() if grad is not None
        }

    def sharded(model, dtype, reentrant):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for module in (*units(model), *model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
        return model

    exact = gradients(copy.deepcopy(initial).double(), tokens)
    for dtype, reentrant in settings:
        ours = sharded(tx.nn.convert(copy.deepcopy(initial), fuse_loss=True), dtype, reentrant)
        with count_products() as products:
            actual = gradients(ours, share)
        assert {name: getattr(products, name) for name in counts} == counts
        stock = gradients(sharded(copy.deepcopy(initial), dtype, reentrant), share)
        assert_as_accurate(actual, stock, exact, dtype)


def fsdp_llama_with_checkpointing(mesh):
    settings = itertools.product([torch.float32, torch.bfloat16], [False, True])
    llama = models.build(models.llama, mesh.device_type)
    check_fsdp_with_checkpointing(mesh, llama, settings, mlps=4, losses=1)


def fsdp_mixtures(mesh):
    """The experts are units of their own, or part of their layers."""
    fused, grouped = (mixtures.build(f, mesh.device_type) for f in (mixtures.qwen3, mixtures.mish))
    settings = [(torch.bfloat16, False)]
    check_fsdp_with_checkpointing(mesh, fused, settings, mixtures.experts_of, mixtures=4)
    check_fsdp_with_checkpointing(mesh, grouped, settings, grouped=16)


def adapted_llama(device):
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(models.build(models.llama, device), config)
    return models.with_small_adapters(model).get_base_model()


def fsdp_with_adapters(mesh):
    settings = [(torch.float32, False), (torch.bfloat16, False)]
    llama = adapted_llama(mesh.device_type)
    check_fsdp_with_checkpointing(mesh, llama, settings, adapted_mlps=4, losses=1)


def ddp_with_adapters(mesh):
    stock, tokens = adapted_llama(mesh.device_type), models.tokens(mesh.device_type)
    ours = nn.parallel.DistributedDataParallel(tx.nn.convert(copy.deepcopy(stock)))
    for _ in range(2):
        with count_products() as products:
            models.loss_and_gradients(ours, tokens.chunk(mesh.size())[mesh.get_rank()])
    assert products.adapted_mlps == 2
    models.loss_and_gradients(stock, tokens)
    torch.testing.assert_close(models.gradients(ours.module), models.gradients(stock))


def ddp_mixture(mesh):
    stock, tokens = (
        mixtures.build(mixtures.mixtral, mesh.device_type),
        models.tokens(mesh.device_type),
    )
    ours = tx.nn.convert(nn.parallel.DistributedDataParallel(copy.deepcopy(stock)))
    with count_products() as products:
        models.loss_and_gradients(ours, tokens.chunk(mesh.size())[mesh.get_rank()])
    assert products.mixtures == 2
    models.loss_and_gradients(stock, tokens)
    torch.testing.assert_close(models.gradients(ours.module), models.gradients(stock))


def ddp_with_a_fused_loss(mesh):
    stock, tokens = models.build(models.gemma2, mesh.device_type), models.tokens(mesh.device_type)
    ours = tx.nn.convert(copy.deepcopy(stock), fuse_loss=True)
    wrapped = nn.parallel.DistributedDataParallel(ours)
    for _ in range(2):
        share = tokens.chunk(mesh.size())[mesh.get_rank()]
        output = wrapped(share, labels=share)
        assert output.logits is None
        output.loss.backward()
        stock(tokens, labels=tokens).loss.backward()
    torch.testing.assert_close(models.gradients(ours), models.gradients(stock))


def fsdp_with_blocks_as_units(mesh):
    """accelerate puts the head in a unit with the last norm, and with a tied embedding."""
    tokens = models.tokens(mesh.device_type)
    share = tokens.chunk(mesh.size())[mesh.get_rank()]

    def sharded(model, dtype):
        tail = [model.lm_head]
        if model.config.tie_word_embeddings:
            tail += [model.model.embed_tokens, model.model.norm]
        for unit in (*(layer.mlp for layer in model.model.layers), tail):
            fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, None, dtype))
        return fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))

    def step(model):
        for _ in range(2):
            found = models.loss_and_gradients(model, share)
        dist.all_reduce(found["loss"].div_(mesh.size()))
        return {name: whole(value) for name, value in found.items()}

    for family, dtype, convert_first in [
        (models.causal("Phi"), torch.float32, True),
        (models.llama, torch.bfloat16, False),
        (models.gemma2, torch.bfloat16, True),
    ]:
        initial = models.build(family, mesh.device_type)
        ours, stock = copy.deepcopy(initial), sharded(copy.deepcopy(initial), dtype)
        ours = sharded(tx.nn.convert(ours, fuse_loss=True) if convert_first else ours, dtype)
        if not convert_first:
            tx.nn.convert(ours, fuse_loss=True)
        with count_products() as products:
            actual = step(ours)
        assert (products.mlps, products.losses) == (4, 2)
        assert actual["loss"] != actual["loss"].bfloat16()
        exact = models.loss_and_gradients(initial.double(), tokens)
        assert_as_accurate(actual, step(stock), exact, dtype)
        assert tx.nn.coverage(tx.nn.revert(ours), share, labels=share).share == 0


def tensor_parallel(mesh):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model, batch = check_training(mesh, lambda m: parallelize_module(m, mesh, plan), False)
    with CommDebugMode() as traffic:
        model(batch).sum().backward()
    assert traffic.get_total_counts() <= 1
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    grads = [
        torch.autograd.grad(m(batch).sum(), list(model.parameters())) for m in (compiled, model)
    ]
    torch.testing.assert_close(*([whole(grad) for grad in each] for each in grads))


def sequence_parallel(mesh):
    stock = nn.Sequential(nn.Linear(16, 26), nn.Linear(26, 16)).to(mesh.device_type)
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(1)),
        "1": RowwiseParallel(output_layouts=Shard(1)),
    }
    model = parallelize_module(tx.nn.convert(copy.deepcopy(stock)), mesh, plan)
    batch = torch.randn(3, 6, 16, device=mesh.device_type)
    model(batch.chunk(mesh.size(), 1)[mesh.get_rank()].contiguous()).square().sum().backward()
    stock(batch).square().sum().backward()
    torch.testing.assert_close(*([whole(p.grad) for p in m.parameters()] for m in (model, stock)))


def every_placement(mesh):
    """Under a partial sum, bias and c count once and the activation sees the whole sum."""
    shapes = [(2, 6, 4), (4, 10), (6, 10), (10,), (), ()]
    inputs = [torch.randn(s, dtype=torch.float64, device=mesh.device_type) for s in shapes]

    def run(tensors, activation):
        a, b, c, bias, alpha, beta = tensors = [x.detach().requires_grad_() for x in tensors]
        y = tx.gemm(a, b, c, alpha=alpha, beta=beta, bias=bias, activation=activation)
        return y, *torch.autograd.grad(whole(y).square().sum(), tensors)

    pairs = itertools.product([Replicate(), Shard(0), Shard(2)], [Replicate(), Shard(0), Shard(1)])
    for (of_a, of_b), activation in itertools.product(pairs, [None, "silu"]):
        placements = [of_a, of_b, *[Replicate()] * 4]
        sharded = [distribute_tensor(x, mesh, [p]) for x, p in zip(inputs, placements, strict=True)]
        results = run(sharded, activation)
        torch.testing.assert_close([whole(x) for x in results], run(inputs, activation))
        if (of_a, of_b, activation) == (Shard(2), Shard(0), None) and mesh.size() > 1:
            assert results[0].placements == (Partial(),)


def sharded_partials(mesh):
    shapes = [(4, 6, 2), (6, 2), ()]
    inputs = [torch.randn(s, dtype=torch.float64, device=mesh.device_type) for s in shapes]

    def run(tensors):
        partials, c, alpha = tensors = [x.detach().requires_grad_() for x in tensors]
        y = tx.splitk_reduce(partials, c, alpha=alpha, beta=3)
        return y, *torch.autograd.grad(whole(y).square().sum(), tensors)

    for given, result in [(Replicate(), Replicate()), (Shard(0), Partial()), (Shard(1), Shard(0))]:
        placements = [given, Replicate(), Replicate()]
        sharded = [distribute_tensor(x, mesh, [p]) for x, p in zip(inputs, placements, strict=True)]
        results = run(sharded)
        torch.testing.assert_close([whole(x) for x in results], run(inputs))
        assert results[0].placements == (result,) or mesh.size() == 1


def what_takes_no_dtensor(mesh):
    x = distribute_tensor(torch.ones(4, 4, device=mesh.device_type), mesh, [Replicate()])
    offsets = distribute_tensor(torch.arange(5, device=mesh.device_type), mesh, [Replicate()])
    for call in (
        lambda: tx.gemm(x, x, out=torch.empty_like(x)),
        lambda: tx.splitk_reduce(x, out=torch.empty_like(x[0])),
        lambda: tx.reduce(x),
        lambda: tx.segment_reduce(x, offsets=offsets),
        lambda: tx.segment_softmax(x, offsets=offsets),
        lambda: tx.segment_expand(x, offsets=offsets, size=4),
    ):
        with pytest.raises(NotImplementedError, match="sharding strategy"):
            call()


def fp8_under_ddp_and_fsdp(mesh):
    """Each rank quantises its own tokens, so the reference takes the shares one by one."""
    precision.MIN_ROWS = 0
    widths = (1600, 1600, 1610, 1600, 8)
    first, up, down, last = (nn.Linear(*sides) for sides in itertools.pairwise(widths))
    initial = nn.Sequential(first, nn.Sequential(up, nn.GELU(), down), last).to(mesh.device_type)
    shares = torch.randn(mesh.size(), 9, 1600, device=mesh.device_type)
    reference = tx.nn.convert(copy.deepcopy(initial), precision="fp8")
    for share in shares:
        (reference(share).square().mean() / mesh.size()).backward()

    def shard(model):
        for unit in model[0], model[1], model:
            fully_shard(unit, mesh=mesh)
        return model

    convert = partial(tx.nn.convert, precision="fp8")
    for steps in (convert, nn.parallel.DistributedDataParallel), (convert, shard), (shard, convert):
        model = steps[1](steps[0](copy.deepcopy(initial)))
        with count_products() as products:
            model(shares[mesh.get_rank()]).square().mean().backward()
        assert (products.scaled, products.mlps) == (2 + 6, 1)
        found = [whole(parameter.grad) for parameter in model.parameters()]
        torch.testing.assert_close(found, [parameter.grad for parameter in reference.parameters()])


def fp8_leaves_tensor_parallel_layers(mesh):
    model = nn.Sequential(nn.Linear(1600, 1600), nn.Linear(1600, 8)).to(mesh.device_type)
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    parallelize_module(tx.nn.convert(model, precision="fp8"), mesh, plan)
    report = tx.nn.coverage(model, torch.randn(3, 1600, device=mesh.device_type))
    assert (report.share, report.fp8, len(report.not_fp8)) == (1, (), 2)


CHECKS = [
    ddp,
    fsdp,
    fsdp_llama_with_checkpointing,
    fsdp_mixtures,
    fsdp_with_adapters,
    ddp_with_adapters,
    ddp_mixture,
    ddp_with_a_fused_loss,
    fsdp_with_blocks_as_units,
    tensor_parallel,
    sequence_parallel,
    every_placement,
    sharded_partials,
    what_takes_no_dtensor,
    fp8_under_ddp_and_fsdp,
    fp8_leaves_tensor_parallel_layers,
]


def worker(rank, size, device, store):
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=60), size, rank)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    mesh = init_device_mesh(device, (size,))
    for check in CHECKS:
        check(mesh)
    dist.destroy_process_group()


def test_against_a_single_process(device, tmp_path):
    # NCCL takes one process for each GPU.
    size = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    torch.multiprocessing.spawn(worker, (size, device, tmp_path / "store"), nprocs=size)
