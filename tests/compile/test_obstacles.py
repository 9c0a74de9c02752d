"""What surrounds a block in Dynamo's graph: readers, mutations, modes, checkpoints and types."""

from functools import partial

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch._inductor import config
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.helpers.lowering import assert_near, blocks, check_fused, check_left, halves, rewritten
from torch_ext._ops.plan import forced

SHAPES = [(2, 9, 24), (40, 24), (24, 40)]


def mlp(x, up, down):
    return F.linear(F.gelu(F.linear(x, up)), down)


def cross_entropy(logits):
    return F.cross_entropy(logits.flatten(0, 1), torch.arange(18, device=logits.device))


# Each block as what follows its first layer, and what the log says of it.
BLOCKS = {
    "mlp": (lambda y, down: F.linear(F.gelu(y), down), "mlp [gelu]"),
    "loss": (lambda y, down: cross_entropy(y.float()), "loss [mean]"),
}
each_block = pytest.mark.parametrize(("finish", "fused"), BLOCKS.values(), ids=BLOCKS)


def whole(finish):
    return lambda x, up, down: finish(F.linear(x, up), down)


def frozen(device):
    return [x.detach() for x in halves(SHAPES, device)]


@each_block
def test_an_intermediate_that_leaves_the_graph(device, finish, fused):
    def function(x, up, down):
        return finish(y := F.linear(x, up), down), y

    inputs = halves(SHAPES, device)
    with blocks() as logged:
        torch.testing.assert_close(rewritten(function)(*inputs), function(*inputs), rtol=0, atol=0)
    assert logged == ["y is an output of the graph"]


@each_block
def test_an_intermediate_with_another_reader(device, finish, fused):
    def function(x, up, down):
        y = F.linear(x, up)
        return finish(y.view(y.shape), down) * y.mean()

    # The MLP is not followed past a node with two readers.
    check_left(function, halves(SHAPES, device), "also read by mean" if "loss" in fused else None)


def test_a_hidden_layer_as_the_residual_or_the_weight(device):
    inputs = halves([(24, 24)] * 2, device)
    check_left(lambda x, w: F.linear(h := F.gelu(x @ w), w) + h, inputs, "also read by add")
    check_left(lambda x, w: F.linear(h := F.gelu(x @ w), h), inputs, "also read by linear")


def test_a_hook_on_an_intermediate(device):
    def function(x, up, down):
        hidden = F.gelu(F.linear(x, up))
        hidden.register_hook(lambda grad: 2 * grad)
        return F.linear(hidden, down)

    with blocks() as logged:
        inputs = halves(SHAPES, device)
        results = (f(*inputs).sum() for f in (rewritten(function), function))
        assert_near(*(torch.autograd.grad(result, inputs) for result in results), 0)
    assert "mlp [gelu]" not in logged


MUTATIONS = {
    "input": lambda x, up: x.mul_(2),
    "weight": lambda x, up: up.zero_(),
    "view": lambda x, up: up[3:].T.add_(1),
    "item": lambda x, up: x.__setitem__(0, 1),
    "out": lambda x, up: torch.add(x.sin(), 1, out=x),
    "flag": lambda x, up: F.relu(x, inplace=True),
    "list": lambda x, up: torch._foreach_mul_([x, up], 2),
    "max_norm": lambda x, up: F.embedding(x.new_zeros(1, dtype=torch.int64), up, max_norm=0.1),
}


@each_block
@pytest.mark.parametrize("name", MUTATIONS)
def test_an_operand_that_changes_in_between(device, finish, fused, name):
    def function(x, up, down):
        y = F.linear(x, up)
        MUTATIONS[name](x, up)
        return finish(y, down)

    check_left(function, frozen(device), "may change one of its operands")


@each_block
def test_mutations_that_it_cannot_see(device, finish, fused):
    def function(x, up, down):
        y = F.linear(x.mul_(2), up)
        down.mul_(0.5)
        result = finish(y, down)
        x.zero_()
        return result

    check_fused(function, frozen(device), [fused])


def test_a_step_that_overwrites_what_a_later_one_reads(device):
    def function(x, up, down):
        y = F.linear(x, up)
        return F.linear(y.to(y.dtype).sigmoid_() * y, down)

    check_left(function, frozen(device), "overwrites a tensor")


def test_an_operand_whose_shape_changes_later(device):
    def function(x, up, down):
        up = up.clone()
        result = mlp(x, up, down)
        return result + up.t_()[0, 0]

    check_left(function, frozen(device), "the graph has t_")


@each_block
def test_grad_mode(device, finish, fused):
    def switches(x, up, down):
        with torch.no_grad():
            y = F.linear(x, up)
        return finish(y, down)

    check_left(switches, halves(SHAPES, device), "_set_grad_enabled_1 comes between")
    check_fused(torch.no_grad()(whole(finish)), halves(SHAPES, device), [fused])


@each_block
@pytest.mark.parametrize("place", ["ambient", "in the graph"])
def test_autocast(device, finish, fused, place):
    autocast = torch.autocast(device, torch.bfloat16)

    def in_region(function):
        def run(*inputs):
            with torch.autocast(device, torch.bfloat16):
                return function(*inputs)

        return run

    function = in_region(whole(finish))
    if place == "ambient":
        compiled = autocast(rewritten(whole(finish), "aot_eager"))
    else:
        compiled = rewritten(function, "aot_eager")
    check_fused(function, halves(SHAPES, device, torch.float32), [fused], compiled, torch.bfloat16)


def test_a_loss_outside_the_layers_autocast(device):
    def function(x, weight):
        with torch.autocast(device, torch.bfloat16):
            logits = F.linear(x, weight)
        return cross_entropy(logits.float())

    inputs, compiled = halves(SHAPES[:2], device, torch.float32), rewritten(function, "aot_eager")
    check_fused(function, inputs, ["loss [mean]"], compiled, torch.bfloat16)


def test_a_layer_outside_the_losss_autocast(device):
    def function(x, weight):
        logits = F.linear(x, weight).float()
        with torch.autocast(device, torch.bfloat16):
            return cross_entropy(logits)

    check_fused(function, halves(SHAPES[:2], device), ["loss [mean]"])


def test_layers_of_two_precisions(device):
    def function(x, up, down):
        with torch.autocast(device, torch.bfloat16):
            hidden = F.gelu(F.linear(x, up))
        return F.linear(hidden.float(), down)

    check_left(function, halves(SHAPES, device, torch.float32), "changes its precision")


@each_block
@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(device, finish, fused, reentrant):
    def function(*inputs):
        if not torch.compiler.is_compiling():  # Eager's reentrant form refuses autograd.grad.
            return whole(finish)(*inputs)
        return checkpoint(whole(finish), *inputs, use_reentrant=reentrant)

    compiled = rewritten(function, "aot_eager_decomp_partition")
    check_fused(function, halves(SHAPES, device), [fused], compiled)


def test_inside_a_nested_compile_region(device):
    region = torch.compiler.nested_compile_region(mlp)

    def function(x, up, down):
        return region(region(x, up, down), up, down)

    compiled = rewritten(function, "aot_eager")
    check_fused(function, halves(SHAPES, device), ["mlp [gelu]"], compiled)


def test_inside_a_selective_checkpoint(device):
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    def function(*inputs):
        return checkpoint(mlp, *inputs, use_reentrant=False, context_fn=policy)

    check_left(function, halves(SHAPES, device), "selective checkpoint")


@each_block
def test_emulate_precision_casts(device, finish, fused):
    with config.patch(emulate_precision_casts=True):
        check_left(whole(finish), halves(SHAPES, device), "emulate_precision_casts")


def test_steps_with_different_annotations(device):
    def function(x, up, down):
        with torch.fx.traceback.annotate({"stage": 0}):
            y = F.linear(x, up)
        return F.linear(F.gelu(y), down)

    check_left(function, halves(SHAPES, device), "annotations")


@pytest.mark.parametrize("kind", ["subclass", "vmap", "integers"])
def test_other_tensors(device, kind):
    x, up, down = frozen("cpu" if kind == "integers" else device)
    function = torch.vmap(mlp, (0, None, None)) if kind == "vmap" else mlp
    if kind == "subclass":
        down = TwoTensor(down, down.clone())
    if kind == "integers":
        x, up, down = ((9 * each).long() for each in (x, up, down))
        function = lambda x, up, down: (x @ up.T).relu() @ down.T  # noqa: E731
    with blocks() as logged:
        results = [f(x, up, down) for f in (rewritten(lambda *args: function(*args)), function)]
    assert logged == ["it has tensors other than plain, dense floating ones"]
    assert torch.equal(*(getattr(result, "a", result) for result in results))


def test_a_tangent(device):
    def function(x, up, down):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(mlp(forward_ad.make_dual(x, x), up, down)).tangent

    check_left(function, frozen(device), "_enter_dual_level")


@each_block
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_types_are_fused_on_the_cpu_only(device, finish, fused, dtype):
    def function(x, up, down):
        y = F.linear(x, up)
        return cross_entropy(y) if "loss" in fused else finish(y, down)

    inputs = halves(SHAPES, device, dtype)
    if device == "cuda":
        check_left(function, inputs, "only 16-bit operands on Hopper")
    else:
        with blocks() as logged:
            results = [[f(*inputs)] for f in (rewritten(function), function)]
        assert logged == [fused]
        assert_near(*results, 8 * torch.finfo(dtype).eps)


@each_block
def test_the_cublas_path_fuses_nothing(hopper, finish, fused):
    inputs = halves(SHAPES, hopper)
    with forced(cublas=True):
        check_left(whole(finish), inputs, "only 16-bit operands on Hopper")
