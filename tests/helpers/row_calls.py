"""Calls of the norms and of rotary, and their comparison with fp64."""

import torch

import torch_ext as tx
from tests.helpers.block_calls import Call
from tests.helpers.support import guarded


def joined(outputs):
    return torch.stack(outputs, -1) if isinstance(outputs, tuple) else outputs


class Norm(Call):
    """A result and its sum are stacked. `dtypes` has those that differ from the input's."""

    def __init__(self, shape, dtype, device, centers=False, given=("weight",), dtypes=(), **layout):
        self.centers, self.function = centers, tx.layer_norm if centers else tx.rms_norm
        tensors = {"input": guarded(shape, dtype, device, **layout).add_(0.5)}
        for name in (name for name in given if centers or name != "bias"):
            own = shape if name == "residual" else shape[-1:]
            tensors[name] = guarded(own, dict(dtypes).get(name, dtype), device, **layout)
        if "residual" in tensors:
            dtype = torch.promote_types(dtype, tensors["residual"].dtype)
            shape = (*shape, 2)
        options = {"eps": 1e-3} | ({"offset": 0.5} if "weight" in given else {})
        self.result_dtype = dtype
        super().__init__(tensors, options, guarded(shape, dtype, device, **layout))

    def ours(self, **arguments):
        return joined(self.function(**arguments))

    def pair(self, input, weight=None, bias=None, *, eps, offset=0, residual=None):
        total = x = input
        if residual is not None:
            total = input + residual
            # The rounded sum is what is normalised.
            x = total + (total.to(self.result_dtype) - total).detach()
        if self.centers:
            x = x - x.mean(-1, keepdim=True)
        x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        x = x * (1 if weight is None else weight + offset) + (0 if bias is None else bias)
        return x if residual is None else (x, total)

    def stock(self, **arguments):
        return joined(self.pair(**arguments))

    def bounds(self, exact):
        """Some roundings of the sum of each element's terms' magnitudes."""
        unit = 16 * torch.finfo(torch.promote_types(self.result_dtype, torch.float32)).eps
        given = {name: x.double() for name, x in self.tensors.items()}
        x, upstream = given["input"] + given.get("residual", 0), self.upstream.double().abs()
        grad, of_sum = upstream.unbind(-1) if "residual" in given else (upstream, 0)

        def mean(y):
            return y.mean(-1, keepdim=True)

        scale = (mean((x - self.centers * mean(x)).square()) + self.options["eps"]).rsqrt()
        n = scale * (x.abs() + self.centers * mean(x.abs()))
        factor = given["weight"].abs() + self.options["offset"] if "weight" in given else 1
        g, result = grad * factor, n * factor + abs(given.get("bias", 0))
        of_input = scale * (g + n * mean(g * n) + mean(g)) + of_sum
        sizes = {"result": joined((result, x.abs())) if "residual" in given else result}
        sizes |= {"input": of_input, "residual": of_input}
        sizes |= {"weight": (grad * n).sum_to_size(x.shape[-1])}
        sizes |= {"bias": grad.sum_to_size(x.shape[-1])}
        return {name: unit * size for name, size in sizes.items()}


class Rotary(Call):
    """Its tables are any numbers, so their halves differ."""

    ours = function = staticmethod(tx.rotary)

    def __init__(self, shape, table, dtype, device, interleaved=False, table_dtype=None, **layout):
        tensors = {"input": guarded(shape, dtype, device, **layout)}
        tensors |= {
            x: guarded(table, table_dtype or dtype, device, **layout) for x in ("cos", "sin")
        }
        upstream = guarded(shape, dtype, device, **layout)
        super().__init__(tensors, {"interleaved": interleaved}, upstream)

    @staticmethod
    def stock(input, cos, sin, *, interleaved, sign=-1):
        rotated = cos.shape[-1]
        x, rest = input[..., :rotated], input[..., rotated:]
        if interleaved:
            turned = torch.stack([sign * x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
        else:
            turned = torch.cat([sign * x[..., rotated // 2 :], x[..., : rotated // 2]], -1)
        return torch.cat([x * cos + turned * sin, rest], -1)

    def bounds(self, exact):
        sizes = self.outcome(lambda **x: self.stock(**x, sign=1), lambda x: x.double().abs())
        return {name: 4 * torch.finfo(self.compute_dtype).eps * x for name, x in sizes.items()}
