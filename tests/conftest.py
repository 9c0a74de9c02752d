import pytest
import torch
from hypothesis import HealthCheck, settings

from torch_ext._ops.plan import forced

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

HAS_CUDA = torch.cuda.is_available()


def pytest_collection_modifyitems(items):
    """A test's fixtures say what it needs, so that `-m` can leave it out."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        devices = [parameters.get(name, "cpu") for name in ("device", "gemm_device")]
        if "cuda" in item.fixturenames or devices != ["cpu", "cpu"]:
            item.add_marker("gpu")
        if "fresh_compiler" in item.fixturenames or item.path.parent.name == "compile":
            item.add_marker("inductor")


def _require_cuda():
    if not HAS_CUDA:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        _require_cuda()
    return request.param


@pytest.fixture(params=["cpu", "cuda", "hopper", "cublas"])
def gemm_device(request):
    """Like `device`, and again without the light kernels, and on other GPUs' path."""
    if request.param == "cpu":
        yield "cpu"
        return
    _require_cuda()
    with forced(cublas=request.param == "cublas", hopper=request.param == "hopper"):
        yield "cuda"


@pytest.fixture
def cuda():
    _require_cuda()
    return "cuda"


@pytest.fixture
def hopper(cuda):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return cuda


@pytest.fixture
def allow_tf32():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.fixture
def roomy_cuda(cuda):
    """For tensors of more than 2^31 elements."""
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free GPU memory")
    yield cuda
    torch.cuda.empty_cache()


@pytest.fixture
def fresh_compiler():
    torch._dynamo.reset()
    # A cached graph would hide a change to a backward formula.
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


@pytest.fixture
def rewrites_of_a_gpu(monkeypatch):
    """convert makes them on the CPU too, where they gain nothing."""
    monkeypatch.setattr("torch_ext._match.graph.is_on_gpu", lambda _: True)
    monkeypatch.setattr("torch_ext._swap.traces._TRACES", {})


@pytest.fixture
def fp8_at_any_size(monkeypatch):
    """Lets the tiny models' layers and batches count as large enough."""
    monkeypatch.setattr("torch_ext._layers.precision.MIN_WIDTH", 0)
    monkeypatch.setattr("torch_ext._layers.precision.MIN_ROWS", 0)
