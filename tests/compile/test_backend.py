"""torch.compile(backend="torch_ext") from end to end: its results, options, log and caches."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.custom_graph_pass import CustomGraphPass
from transformers.activations import ACT2FN

import torch_ext as tx
from tests.helpers.lowering import compare, folds, padded, without_blocks
from tests.helpers.support import (
    ACTIVATIONS,
    INF,
    NAN,
    count_our_products,
    kernel_names,
    leaves,
    run_python,
)
from torch_ext._compile import backend
from torch_ext._compile.lowering import LoweringPass, _Pass

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture
def lowered():
    with folds() as folded:
        yield folded


@without_blocks
def test_folds_survive_inductors_earlier_passes(device, lowered):
    activations = [*ACTIVATIONS.values(), ACT2FN["gelu_new"], ACT2FN["gelu_fast"]]

    def function(x, w, bias, r):
        for activation in activations:
            x = activation(F.linear(x, w, bias))
        x = x @ w / 8 + 3 * r
        return (r[..., :9].baddbmm(x, x.mT) @ r).float()

    shapes = [(2, 9, 24), (24, 24), (24,), (2, 9, 24)]
    inputs = [torch.randn(s, device=device).half() / 4 for s in shapes]
    # On CUDA, Inductor may pad a product if it times that as faster, which changes what is folded.
    with torch._inductor.config.patch(shape_padding=False):
        compare(function, inputs, tolerance=2e-3)
    names = [*ACTIVATIONS, "gelu_tanh", "gelu_tanh"]
    assert lowered == [*(f"[bias, {name}]" for name in names), "[alpha, c, beta]", "[c]", "[cast]"]


def test_large_products_and_nan_keep_their_values(device):
    def function(x, weights, zero):
        first, second, third = (x @ w for w in weights)
        return F.silu(30000 * torch.tanh(first / 30000)), second / INF, third * zero

    x = padded(torch.tensor([1e5, NAN], device=device))
    inputs = x, [x.new_ones(2, 2) for _ in range(3)], x.new_zeros(())
    results = torch.compile(function, backend="torch_ext", fullgraph=True)(*inputs)
    torch.testing.assert_close(results, function(*inputs), equal_nan=True)
    assert results[0][0, 0].round() == 29924


def mlp(x, w1, b1, w2):
    return x + F.linear(F.gelu(F.linear(x, w1, b1)), w2)


def mlp_inputs(rows, device):
    return leaves([(2, rows, 24), (40, 24), (40,), (24, 40)], device, torch.float32)


@without_blocks
def test_forward_and_backward_for_all_sizes(device, lowered):
    compiled = torch.compile(mlp, backend="torch_ext", fullgraph=True, dynamic=True)
    compare(mlp, mlp_inputs(9, device), compiled)
    assert lowered[:2] == ["[bias, gelu]", "[c]"]
    assert len(lowered) == 6
    assert None not in lowered
    with torch.compiler.set_stance("fail_on_recompile"):
        compare(mlp, mlp_inputs(31, device), compiled)


@without_blocks
def test_under_autocast_weight_gradients_come_in_fp32(device, lowered):
    compare(torch.autocast(device, torch.bfloat16)(mlp), mlp_inputs(9, device), tolerance=2e-2)
    assert lowered[0] == "[bias, gelu]"
    assert len(lowered) == 6


@pytest.mark.parametrize(("multiply", "name"), [(torch.mm, "torch_ext"), (tx.gemm, "inductor")])
def test_autocast_around_a_compiled_backward_pass_changes_nothing(device, multiply, name):
    compiled = torch.compile(lambda a, b: multiply(a.sin(), b), backend=name)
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


@without_blocks
def test_reduce_overhead_replays_our_kernels(hopper):
    compiled = torch.compile(mlp, backend="torch_ext", mode="reduce-overhead")
    for _ in range(4):
        compare(mlp, mlp_inputs(64, hopper), compiled)
    inputs = mlp_inputs(64, hopper)
    names = kernel_names(lambda: compiled(*inputs).sum().backward())
    assert count_our_products(names) == 6


class Recorder(CustomGraphPass):
    def __init__(self, identity="recorder"):
        self.identity, self.seen = identity, []

    def __call__(self, graph):
        self.seen.extend(node.target for node in graph.nodes)

    def uuid(self):
        return self.identity


def test_options_and_the_users_own_passes(lowered):
    x, passes = torch.randn(20, 20), [Recorder(), Recorder()]
    options = {"post_grad_custom_pre_pass": passes}
    compare(torch.mm, [x, x], torch.compile(torch.mm, backend="torch_ext", options=options))
    assert all(torch.ops.aten.mm.default in each.seen for each in passes)
    assert lowered == ["[]"]
    with pytest.raises(Exception, match="Unexpected optimization option"):
        torch.compile(lambda y: y + 1, backend="torch_ext", options={"no_such_option": 1})(x)


def test_the_mode_a_name_and_a_configured_pass_reach_inductor(monkeypatch):
    class Inductor(torch._TorchCompileInductorWrapper):
        """Takes a name, as from PyTorch 2.16, and compiles nothing."""

        def __init__(self, mode, options, dynamic, name=None):
            super().__init__(mode, options, dynamic)
            self.name = name

        def __call__(self, graph, inputs):
            return self

    monkeypatch.setattr(torch, "_TorchCompileInductorWrapper", Inductor)
    own = Recorder()
    with torch._inductor.config.patch(post_grad_custom_pre_pass=own):
        inductor = backend(
            torch.fx.symbolic_trace(torch.nn.Identity()), [], mode="reduce-overhead", name="block"
        )
    assert inductor.name == "block"
    assert inductor.config["triton.cudagraphs"]
    assert inductor.config["post_grad_custom_pre_pass"].users_passes == [own]


def test_only_a_pass_that_asks_is_told_about_inference():
    told = []

    class Aware(_Pass):
        uuid = None

        def __call__(self, graph, is_inference):
            told.append(is_inference)

    LoweringPass([Aware(), lambda graph: told.append(None)])(torch.fx.Graph(), is_inference=True)
    assert told == [True, None]


def test_the_users_passes_are_part_of_the_cache_key():
    a, b = Recorder("a"), Recorder("b")
    keys = {LoweringPass(users).uuid() for users in (None, a, b, [a, b], (b, a))}
    assert len(keys - {None}) == 5
    for nameless in (Recorder(None), lambda graph: None):
        assert LoweringPass([a, nameless]).uuid() is None


def test_a_warm_cache_keeps_the_backends_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCH_LOGS", "output_code")
    script = """
        import logging, torch, torch_ext
        logging.basicConfig()
        logging.getLogger("torch_ext").setLevel(logging.INFO)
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
    assert [run.stderr.count("INFO:torch_ext:lowered") for run in (cold, warm)] == [3, 0]
    assert "torch.ops.torch_ext._gemm.default(" in warm.stderr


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
