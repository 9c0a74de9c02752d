"""Bad arguments of grouped_gemm, and malformed offsets."""

import pytest
import torch

import torch_ext as tx
from tests.helpers.groups import FORMS
from tests.helpers.support import run_python
from torch_ext._ops.plan import forced

ones, indices = torch.ones, torch.tensor
BAD_ARGUMENTS = [
    ({"a": ones(1, 6, 4)}, r"a of shape \[T, K\] or \[M, T\], got \[1, 6, 4\]"),
    ({"b": ones(4)}, r"b of shape \[G, 4, N\] or \[4, N\] for a of shape \[6, 4\], got \[4\]"),
    ({"b": ones(2, 5, 3)}, r"b of shape \[G, 4, N\] or \[4, N\] .* got \[2, 5, 3\]"),
    ({"b": ones(5, 3)}, r"b of shape \[G, 4, N\] or \[4, N\] .* got \[5, 3\]"),
    ({"b": ones(3, 4, 3)}, r"offsets to have G \+ 1 = 4 entries for b of shape .*, got 3"),
    ({"b": ones(2, 4, 3).half()}, "b to have the dtype of a, torch.float32, got torch.float16"),
    ({"a": ones(6, 4).int()}, "a to be float16, .* got torch.int32"),
    ({"offsets": ones(3)}, "offsets to be int32 or int64, got torch.float32"),
    ({"offsets": indices([[0, 1, 2]])}, r"offsets to have 1 dimension, got shape \[1, 3\]"),
    ({"offsets": ones(0).int()}, "offsets to have one more entry .* got an empty tensor"),
    ({"bias": ones(3)}, r"bias of shape \[2, 3\], got \[3\]"),
    ({"bias": ones(1, 3)}, r"bias of shape \[2, 3\], got \[1, 3\]"),
    ({"bias": ones(2, 3).half()}, "bias to be torch.float32 or the operands'"),
    ({"c": ones(2, 3)}, r"c to broadcast to the result's shape \[6, 3\], got \[2, 3\]"),
    ({"alpha": ones(2)}, r"alpha to be a number or a one-element tensor, got shape \[2\]"),
    ({"activation": "tanh"}, "activation to be None, .* got 'tanh'"),
    ({"out_dtype": torch.float16}, "out_dtype to be torch.float32 or the operands'"),
    ({"out": ones(6, 4)}, r"out of shape \[6, 3\], got \[6, 4\]"),
]
MALFORMED = [
    ([0, 3, 2], r"offsets that do not decrease, got offsets\[2\] = 2 after 3"),
    ([-1, 2, 9], r"offsets from 0 to the number of rows, 4, got offsets\[0\] = -1"),
    ([0, 2, 5], r"offsets from 0 to the number of rows, 4, got offsets\[2\] = 5"),
]


def arguments(device, **changes):
    given = {"a": ones(6, 4), "b": ones(2, 4, 3), "offsets": indices([0, 2, 6])} | changes
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in given.items()}


@pytest.mark.parametrize(("changes", "message"), BAD_ARGUMENTS)
def test_bad_arguments(device, changes, message):
    for each in (device, "meta"):
        with pytest.raises(RuntimeError, match=f"grouped_gemm: expected {message}"):
            tx.grouped_gemm(**arguments(each, **changes))


def test_offsets_on_another_device(cuda):
    with pytest.raises(RuntimeError, match="expected offsets on the device of a, cuda:0, got cpu"):
        tx.grouped_gemm(**arguments(cuda) | {"offsets": indices([0, 2, 6])})


@pytest.mark.parametrize("name", ["a", "b", "c", "bias", "offsets"])
def test_out_must_not_overlap_an_input(device, name):
    memory = torch.zeros(24, device=device)
    views = {
        "a": memory.view(6, 4),
        "b": memory.view(2, 4, 3),
        "c": memory[1:19].view(6, 3),
        "bias": memory[:6].view(2, 3),
        "offsets": memory[:3].view(torch.int32),
    }
    with pytest.raises(RuntimeError, match=rf"grouped_gemm: .*out.* {name}\b"):
        tx.grouped_gemm(**arguments(device) | {name: views[name]}, out=memory[:18].view(6, 3))


def test_out_has_no_autograd(device):
    given = arguments(device, out=ones(6, 3))
    given["b"].requires_grad_()
    with pytest.raises(RuntimeError, match="out= does not support automatic differentiation"):
        tx.grouped_gemm(**given)


def check_refused(form, offsets, message, device):
    b, out = (ones(2, 4, 3), ones(4, 3)) if form == "rows" else (ones(4, 3), ones(2, 4, 3))
    given = arguments(device, a=ones(4, 4), b=b, offsets=indices(offsets), out=out)
    with pytest.raises(RuntimeError, match=f"grouped_gemm: expected {message}"):
        tx.grouped_gemm(**given)
    assert (given["out"] == 1).all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("offsets", "message"), MALFORMED)
def test_malformed_offsets_are_refused_before_anything_is_written(form, offsets, message):
    check_refused(form, offsets, message, "cpu")


@pytest.mark.parametrize("form", FORMS)
def test_other_gpus_refuse_malformed_offsets_too(cuda, form):
    with forced(cublas=True):
        check_refused(form, *MALFORMED[0], cuda)


@pytest.mark.parametrize(
    ("operands", "offsets"),
    [("x, x.expand(2, 64, 64)", [0, 9, 8]), ("x, x", [-1, 9, 64]), ("x, x", [0, 9, 2**32 + 10])],
)
def test_the_kernel_asserts_on_malformed_offsets(hopper, operands, offsets):
    # A failed assertion ends the CUDA context, hence a process of its own.
    process = run_python(f"""
        import torch, torch_ext as tx
        x = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda")
        tx.grouped_gemm({operands}, offsets=torch.tensor({offsets}, device="cuda"))
        torch.cuda.synchronize()
    """)
    assert "device-side assert" in process.stderr
