"""Records what a release stores and offers, from the programs.py in its folder.

PYTHONPATH=<a built checkout of the release> python tests/released/record.py tests/released/v2
"""

import copy
import inspect
import json
import runpy
import sys
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import ProfilerActivity

import torch_ext as tx

ATTRIBUTES = ("split_k", "fuse_wgrad_accumulation", "precision", "note")
BLOCKS = {f"torch_ext::{name}" for name in ("mlp", "moe", "linear_cross_entropy")}


def parameters(function):
    """Each as its name, its kind, and its default's repr or None."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def public_signatures():
    """What cannot be called has no parameters."""
    members = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (tx, tx.nn, tx.compat)
        for name in module.__all__
    }
    members["torch_ext.nn.Linear.forward"] = tx.nn.Linear.forward
    return {name: parameters(x) if callable(x) else [] for name, x in members.items()}


def operator_schemas():
    return sorted(
        str(schema)
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("torch_ext::")
    )


def layers(model):
    """What a pickle must keep of each layer, besides its tensors."""
    pairs = zip(model.modules(), tx.nn.revert(copy.deepcopy(model)).modules(), strict=True)
    return [
        {
            "class": type(layer).__name__,
            "is_ours": any(cls.__module__.startswith("torch_ext") for cls in type(layer).__mro__),
            "reverts": type(reverted) is not type(layer),
            **{k: getattr(layer, k, None) for k in ATTRIBUTES},
        }
        for layer, reverted in list(pairs)[1:]
    ]


def call(programs, name, model, x):
    """The output, and the blocks that ran. CALLS has the models that take more than the input."""
    with torch.no_grad(), torch.profiler.profile(activities=[ProfilerActivity.CPU]) as profile:
        output = programs.get("CALLS", {}).get(name, torch.nn.Module.__call__)(model, x)
    return output, sorted({event.name for event in profile.events()} & BLOCKS)


def save_program(program, path):
    for node in program.graph.nodes:
        # It holds the paths of the machine that exported.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path)


def record(folder):
    programs, results = runpy.run_path(str(folder / "programs.py")), {}
    torch.manual_seed(0)
    for name, build in (programs["PICKLED"] | programs["EXPORTED"]).items():
        model, x = build(), torch.randn(6, 8)
        output, blocks = call(programs, name, model, x)
        results[name] = {"state": model.state_dict(), "input": x, "output": output}
        if name in programs["PICKLED"]:
            torch.save(model, folder / f"{name}.pickled.pt")
            results[name] |= {"layers": layers(model), "blocks": blocks}
            results[name]["parameters"] = [key for key, _ in model.named_parameters()]
        else:
            traced = make_fx(model)(x) if name in programs["TRACED_FIRST"] else model
            program = torch.export.export(traced, (x,))
            save_program(program, folder / f"{name}.exported.pt2")
            save_program(program.run_decompositions(), folder / f"{name}.decomposed.pt2")
    torch.save(results, folder / "results.pt")
    lines = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in public_signatures().items()]
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "schemas.txt").write_text("".join(f"{schema}\n" for schema in operator_schemas()))


if __name__ == "__main__":
    print("recording", tx.__path__[0])
    record(Path(sys.argv[1]))
