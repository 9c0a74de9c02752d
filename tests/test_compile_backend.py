"""torch.compile(backend="torch_ext"): what is lowered and folded, and that results hold."""

import logging
import math

import pytest
import torch
import torch.nn.functional as F
from support import ACTIVATIONS, kernel_names, leaves, run_python
from torch._inductor.custom_graph_pass import CustomGraphPass

import torch_ext as tx

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture
def lowered():
    """What was folded into each lowered product, from the log."""
    folded = []
    handler = logging.Handler()
    handler.emit = lambda record: folded.append(record.getMessage().partition(" with ")[2] or None)
    logger = logging.getLogger("torch_ext")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield folded
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)


def compare(function, inputs, compiled=None, tolerance=1e-5):
    compiled = compiled or torch.compile(function, backend="torch_ext", fullgraph=True)
    results = []
    for f in (compiled, function):
        y = f(*inputs)
        grads = (
            torch.autograd.grad(y, inputs, y.detach(), allow_unused=True) if y.requires_grad else ()
        )
        results.append([y, *(grad for grad in grads if grad is not None)])
    for got, wanted in zip(*results, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert (got - wanted).double().norm() <= tolerance * wanted.double().norm()


def hugging_face_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


# Of x [2, 9, 24], w [32, 24], bias [32], r [2, 9, 32] and a scalar s.
FORMULAS = {
    "plain": (lambda x, w, bias, r, s: x @ w.T, "[]"),
    "number": (lambda x, w, bias, r, s: x @ w.T / 8, "[alpha]"),
    "gate": (lambda x, w, bias, r, s: r + s * (x @ w.T), "[alpha, c]"),
    "scaled residual": (lambda x, w, bias, r, s: x @ w.T + s * r, "[c, beta]"),
    "subtraction": (lambda x, w, bias, r, s: F.linear(x, w, bias) - r, "[bias, c, beta]"),
    "addmm": (lambda x, w, bias, r, s: r[0].addmm(x[0], w.T, alpha=2, beta=3), "[alpha, c, beta]"),
    "baddbmm": (lambda x, w, bias, r, s: r[..., :9].baddbmm(x, x.mT), "[c]"),
    "bmm": (lambda x, w, bias, r, s: x @ x.mT * 0.5, "[alpha]"),
    "cast": (lambda x, w, bias, r, s: (x @ w.T).float(), "[cast]"),
    "late bias": (lambda x, w, bias, r, s: (x @ w.T + bias).relu(), "[bias, relu]"),
    "spelled out": (lambda x, w, bias, r, s: hugging_face_gelu(x @ w.T), "[gelu_tanh]"),
    **{
        name: (lambda x, w, bias, r, s, f=f: f(F.linear(x, w, bias)), f"[bias, {name}]")
        for name, f in ACTIVATIONS.items()
    },
    # These must stay with Inductor.
    "product subtracted": (lambda x, w, bias, r, s: r - x @ w.T, "[]"),
    "scale after bias": (lambda x, w, bias, r, s: F.linear(x, w, bias) * 2, "[bias]"),
    "almost silu": (lambda x, w, bias, r, s: (y := x @ w.T) * (1.702 * y).sigmoid(), "[]"),
    "almost relu": (lambda x, w, bias, r, s: (y := x @ w.T) * (100 * y).sigmoid(), "[]"),
    "residual after activation": (lambda x, w, bias, r, s: F.gelu(x @ w.T) + r, "[]"),
    "residual before a norm": (lambda x, w, bias, r, s: F.layer_norm(x @ w.T + r, [32]), "[]"),
    "read twice": (lambda x, w, bias, r, s: (y := x @ w.T) + r + y.sum(), "[]"),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_what_is_folded(device, lowered, name):
    formula, expected = FORMULAS[name]
    shapes = [(2, 9, 24), (32, 24), (32,), (2, 9, 32), ()]
    compare(formula, [torch.randn(s, device=device).half() for s in shapes], tolerance=2e-3)
    assert lowered == [expected]


def mlp(x, w1, b1, w2):
    return x + F.linear(F.gelu(F.linear(x, w1, b1)), w2)


def mlp_inputs(rows, device):
    return leaves([(2, rows, 24), (40, 24), (40,), (24, 40)], device, torch.float32)


def test_forward_and_backward_for_all_sizes(device, lowered):
    compiled = torch.compile(mlp, backend="torch_ext", fullgraph=True, dynamic=True)
    compare(mlp, mlp_inputs(9, device), compiled)
    assert lowered[:2] == ["[bias, gelu]", "[c]"]
    assert len(lowered) == 6
    assert None not in lowered
    with torch.compiler.set_stance("fail_on_recompile"):
        compare(mlp, mlp_inputs(31, device), compiled)


def test_under_autocast_weight_gradients_come_in_fp32(device, lowered):
    compare(torch.autocast(device, torch.bfloat16)(mlp), mlp_inputs(9, device), tolerance=2e-2)
    assert lowered[0] == "[bias, gelu]"
    assert len(lowered) == 6


@pytest.mark.parametrize(("multiply", "backend"), [(torch.mm, "torch_ext"), (tx.gemm, "inductor")])
def test_autocast_around_a_compiled_backward_pass_changes_nothing(device, multiply, backend):
    compiled = torch.compile(lambda a, b: multiply(a.sin(), b), backend=backend)
    inputs = leaves([(20, 20)] * 2, device, torch.float32)
    expected = torch.autograd.grad(compiled(*inputs).sum(), inputs)
    loss = compiled(*inputs).sum()
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected, rtol=0, atol=0)


def test_a_narrowing_cast_and_a_symbolic_factor_are_not_folded(lowered):
    def function(x):
        coarse = F.silu((x @ x).to(torch.float8_e4m3fn).float())
        return torch.sub(coarse @ x, x, alpha=x.shape[0])

    compiled = torch.compile(function, backend="torch_ext", dynamic=True)
    compare(function, [torch.randint(-2, 3, (20, 20)).float()], compiled)
    assert lowered == ["[]", "[]"]


def test_other_types_are_left_to_inductor(lowered):
    x = torch.randint(9, (20, 20))
    assert torch.equal(torch.compile(torch.mm, backend="torch_ext")(x, x), x @ x)
    assert lowered == [None]


def test_reduce_overhead_replays_our_kernels(hopper):
    compiled = torch.compile(mlp, backend="torch_ext", mode="reduce-overhead")
    for _ in range(4):
        compare(mlp, mlp_inputs(64, hopper), compiled)
    inputs = mlp_inputs(64, hopper)
    names = kernel_names(lambda: compiled(*inputs).sum().backward())
    assert sum("hopper::gemm_kernel" in name for name in names) == 6


def test_options_and_a_users_own_pass(lowered):
    seen = []

    class Pass(CustomGraphPass):
        def __call__(self, graph):
            seen.extend(node.target for node in graph.nodes)

        def uuid(self):
            return "test"

    x = torch.randn(20, 20)
    options = {"post_grad_custom_pre_pass": Pass()}
    compare(torch.mm, [x, x], torch.compile(torch.mm, backend="torch_ext", options=options))
    assert torch.ops.aten.mm.default in seen
    assert lowered == ["[]"]
    with pytest.raises(Exception, match="Unexpected optimization option"):
        torch.compile(lambda y: y + 1, backend="torch_ext", options={"no_such_option": 1})(x)


def test_a_warm_cache_keeps_the_backends_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    script = """
        import torch, torch_ext
        from torch._dynamo.utils import counters
        x = torch.ones(20, 20, requires_grad=True)
        for backend in ("inductor", "torch_ext"):
            compiled = torch.compile(lambda y: y @ y, backend=backend)
            torch.autograd.grad(compiled(x), x, x.detach())
            with torch.profiler.profile() as profile:
                assert (torch.autograd.grad(compiled(x), x, x.detach())[0] == 40).all()
            print(sum(event.name == "torch_ext::_gemm" for event in profile.events()) >= 3)
        print(counters["aot_autograd"]["autograd_cache_hit"])
    """
    cold, warm = run_python(script), run_python(script)
    assert cold.stdout.split() == ["False", "True", "0"], cold.stderr
    assert warm.stdout.split() == ["False", "True", "2"], warm.stderr


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = tx.nn.Linear(16, 16)
        self.gate = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, x, offsets):
        y = tx.gemm(self.layer(x), self.layer.weight, x, alpha=self.gate, activation="silu")
        total = torch.ones_like(x)
        tx.gemm(y.detach(), self.layer.weight.detach(), total, out=total)
        return tx.segment_reduce(y + total, "max", offsets=offsets)


@pytest.mark.parametrize("ahead_of_time", [False, True])
def test_export_and_aot_inductor(device, tmp_path, ahead_of_time):
    def inputs(rows):
        return torch.randn(rows, 16, device=device), torch.tensor([0, 3, rows], device=device)

    block, path = Block().to(device), str(tmp_path / "block.pt2")
    program = torch.export.export(
        block, inputs(9), dynamic_shapes=[{0: torch.export.Dim.AUTO}, None]
    )
    if ahead_of_time:
        torch._inductor.aoti_compile_and_package(program, package_path=path)
        loaded = torch._inductor.aoti_load_package(path)
    else:
        torch.export.save(program, path)
        loaded = torch.export.load(path).module()
    arguments = inputs(20)
    torch.testing.assert_close(loaded(*arguments), block(*arguments))
