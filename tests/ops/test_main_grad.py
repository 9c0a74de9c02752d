"""nn.Linear accumulating into weight.main_grad."""

import pytest
import torch

import torch_ext as tx


def make_layer(device, dtype):
    layer = tx.nn.Linear(40, 24, device=device, dtype=dtype, fuse_wgrad_accumulation=True)
    layer.weight.main_grad = torch.ones(24, 40, device=device)
    return layer


@pytest.mark.parametrize("mode", ["eager", "autocast", "compile"])
@pytest.mark.parametrize("shape", [(40,), (3, 50, 40), (0, 40)])
@pytest.mark.usefixtures("fresh_compiler")
def test_micro_batches_add_up_in_fp32(device, mode, shape):
    dtype = torch.float32 if mode == "autocast" else torch.bfloat16
    layer = make_layer(device, dtype)
    forward = torch.compile(layer, backend="aot_eager") if mode == "compile" else layer
    expected = layer.weight.main_grad.double()
    for _ in range(3):
        x = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
        with torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"):
            y = forward(x).mul_(2)
            plain = tx.linear(x.bfloat16(), layer.weight, layer.bias) * 2
        dy = torch.randn_like(y)
        layer.bias.grad = None
        y.backward(dy)
        others = torch.autograd.grad(plain, [x, layer.bias], dy)
        torch.testing.assert_close((x.grad, layer.bias.grad), others, rtol=0, atol=0)
        expected += 2 * dy.view(-1, 24).double().T @ x.detach().bfloat16().view(-1, 40).double()
    assert layer.weight.grad is None
    assert (layer.weight.main_grad - expected).norm() <= 1e-6 * expected.norm()


def test_megatron_is_told_and_its_hook_runs():
    layer = make_layer("cpu", torch.float32)
    layer.weight.grad_added_to_main_grad = False
    seen = []
    layer.weight.register_post_accumulate_grad_hook(
        lambda weight: seen.append((weight.grad_added_to_main_grad, bool(weight.grad.any())))
    )
    layer(torch.ones(2, 40)).sum().backward()
    assert seen == [(True, False)]
    assert (layer.weight.main_grad == 3).all()


def test_other_kinds_of_backward_pass_leave_the_buffer_alone():
    layer, x = make_layer("cpu", torch.float32), torch.ones(2, 40, requires_grad=True)
    torch.autograd.grad(layer(x).sum(), x)
    with pytest.raises(RuntimeError, match="does not support create_graph"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    assert (layer.weight.main_grad == 1).all()


def test_a_frozen_weight_is_left_alone():
    layer = make_layer("cpu", torch.float32)
    layer.weight.requires_grad_(False)
    layer(torch.ones(2, 40)).sum().backward()
    assert (layer.weight.main_grad == 1).all()


@pytest.mark.parametrize(("main_grad", "found"), [(None, "None"), (torch.ones(3), r"shape \[3\]")])
def test_a_missing_or_wrong_buffer_is_named(main_grad, found):
    layer = make_layer("cpu", torch.float32)
    layer.weight.main_grad = main_grad
    with pytest.raises(RuntimeError, match=rf"weight.main_grad .* \[24, 40\], got {found}"):
        layer(torch.ones(2, 40)).sum().backward()


def test_megatrons_fsdp_hands_out_a_buffer_to_be_overwritten(device):
    layer = tx.nn.Linear(40, 24, device=device, fuse_wgrad_accumulation=True)
    buffer = torch.full((24, 40), float("nan"), device=device)
    layer.weight.get_main_grad = lambda: buffer
    for overwrites, total in [(True, 2), (False, 4), (True, 2)]:
        layer.weight.overwrite_main_grad = overwrites
        layer(torch.ones(2, 40, device=device)).sum().backward()
        assert layer.weight.main_grad is buffer
        assert (buffer == total).all()
