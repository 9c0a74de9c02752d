"""DTensor's sharding rules. Each lists the placements of (outputs, inputs) that need no traffic."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor.experimental import register_sharding

from torch_ext._library import ops

Spec = Any  # A DTensorSpec, or None for an absent tensor.
Placements = Sequence[Placement | None]
Rules = Iterator[tuple[Placements, Placements]]


def _rule(op: Any) -> Callable[[Callable[..., Rules]], Callable[..., Rules]]:
    """Registers rules that cover the leading arguments; later tensors are replicated."""

    def register(rules: Callable[..., Rules]) -> Callable[..., Rules]:
        def for_given_tensors(*args: Any) -> list[tuple[Placements, Placements]]:
            def given(inputs: Placements) -> Placements:
                padded = [*inputs, *[Replicate()] * (len(args) - len(inputs))]
                return [p for p, arg in zip(padded, args, strict=True) if hasattr(arg, "mesh")]

            return [(list(outputs), given(inputs)) for outputs, inputs in rules(*args)]

        register_sharding(op)(for_given_tensors)
        # By default the cache of decisions does not see which of the optional tensors were given.
        DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[op] = RuntimeSchemaInfo(0)
        return rules

    return register


def _along(spec: Spec, dim: int) -> Placement:
    """For a tensor that broadcasts to one which is sharded along a negative dimension."""
    if spec is None or -dim > spec.ndim or spec.shape[dim] == 1:
        return Replicate()
    return Shard(spec.ndim + dim)


@_rule(ops._gemm.default)
def _gemm(a: Spec, b: Spec, c: Spec, bias: Spec, *options: Any) -> Rules:
    yield [Replicate()], []
    rank = max(a.ndim, b.ndim)
    for dim in range(-rank, 0):
        of_a = _along(a, dim) if dim != -1 else Replicate()
        of_b = _along(b, dim) if dim != -2 else Replicate()
        # The backward pass flattens the leading dimensions, which DTensor allows only if no later
        # one is sharded. So such a placement is kept, but never chosen.
        is_kept = any(p.is_shard() and p in x.placements for p, x in [(of_a, a), (of_b, b)])
        if (of_a.is_shard() or of_b.is_shard()) and (dim in (-rank, -1) or is_kept):
            yield [Shard(rank + dim)], [of_a, of_b, _along(c, dim), _along(bias, dim)]
    # As partial sums, c and bias count once. An activation needs the whole sum.
    if options[-1] is None:
        yield [Partial()], [Shard(a.ndim - 1), Shard(b.ndim - 2), Partial(), Partial()]


@_rule(ops._gemm_with_pre_activation.default)
def _gemm_with_pre_activation(*args: Any) -> Rules:
    return (([*outputs, *outputs], inputs) for outputs, inputs in _gemm(*args))


@_rule(ops._epilogue_backward.default)
def _epilogue_backward(
    grad: Spec, pre_activation: Spec, activation: str | None, c: Spec, *options: Any
) -> Rules:
    def wanted(*outputs: Placement) -> Placements:
        return [p if dtype else None for p, dtype in zip(outputs, options[2:6], strict=True)]

    yield wanted(*[Replicate()] * 4), []
    for dim in range(-grad.ndim, 0):
        if (shard := _along(grad, dim)).is_shard():
            bias = Shard(0) if dim == -1 else Partial()
            yield wanted(shard, shard, bias, Partial()), [shard, shard, None, _along(c, dim)]


@_rule(ops._splitk_reduce.default)
def _splitk_reduce(partials: Spec, c: Spec, *options: Any) -> Rules:
    summed, rank = options[-2] % partials.ndim, partials.ndim - 1
    yield [Replicate()], []
    yield [Partial()], [Shard(summed), Partial()]
    for dim in range(rank):
        yield [Shard(dim)], [Shard(dim + (dim >= summed)), _along(c, dim - rank)]
