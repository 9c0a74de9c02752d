"""Random sizes, strides, types, options and frozen arguments of both blocks. Seeded."""

import pytest
import torch
from hypothesis import strategies as st

from tests.helpers.block_calls import BIASES, REDUCTIONS, Loss, Mlp, logits_limited
from tests.helpers.support import ACTIVATIONS, FLOATS, poisoned
from tests.ops.test_properties import SHARDS, draw_tensor, explore

tokens = st.tuples(st.integers(1, 150)) | st.tuples(st.integers(1, 3), st.integers(1, 50))
widths = st.integers(1, 150) | st.sampled_from([64, 128, 192])


def check_with_any_layouts(draw, call):
    for name in call.trained:
        x = call.tensors[name]
        call.tensors[name] = draw_tensor(draw, poisoned, x.shape, x.dtype, x.device).copy_(x)
    call.trained = [name for name in call.trained if not draw(st.booleans())]
    call.check()


@pytest.mark.parametrize("shard", range(SHARDS))
def test_mlp(gemm_device, shard):
    def check(draw):
        given = [name for name in ("gate", *BIASES, "residual") if draw(st.booleans())]
        call = Mlp(
            (*draw(tokens), draw(widths), draw(widths), draw(widths)),
            draw(st.sampled_from(FLOATS)),
            gemm_device,
            [name for name in given if name != "gate_bias" or "gate" in given],
            draw(st.sampled_from(list(ACTIVATIONS))),
            draw(st.sampled_from([None, torch.float32])),
        )
        check_with_any_layouts(draw, call)

    explore(check, shard)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_loss(gemm_device, shard):
    def check(draw):
        call = Loss(
            (*draw(tokens), draw(widths), draw(st.integers(1, 700))),
            draw(st.sampled_from(FLOATS)),
            gemm_device,
            draw(st.sampled_from([False, True, torch.float32])),
            reduction=draw(st.sampled_from(REDUCTIONS)),
            ignore_index=draw(st.sampled_from([-100, 0])),
            label_smoothing=draw(st.sampled_from([0.0, 0.3])),
            softcap=draw(st.sampled_from([None, 4.0])),
        )
        call.tensors["input"] *= draw(st.sampled_from([1, 10, 100]))
        with logits_limited(draw(st.sampled_from([None, 30_000]))):
            check_with_any_layouts(draw, call)

    explore(check, shard)
