"""Records what a release stores and offers, from the programs.py in its folder.

PYTHONPATH=<a built checkout of the release> python tests/released/record.py tests/released/v1
"""

import copy
import inspect
import json
import runpy
import sys
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torch_ext as tx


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
    return [
        {
            "class": type(layer).__name__,
            "is_ours": any(cls.__module__.startswith("torch_ext") for cls in type(layer).__mro__),
            "reverts": type(reverted) is not type(layer),
            **{k: getattr(layer, k, None) for k in ("split_k", "fuse_wgrad_accumulation", "note")},
        }
        for layer, reverted in zip(model, tx.nn.revert(copy.deepcopy(model)), strict=True)
    ]


def save_program(program, path):
    for node in program.graph.nodes:
        # It holds the paths of the machine that exported.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path)


def record(folder):
    programs, results = runpy.run_path(folder / "programs.py"), {}
    torch.manual_seed(0)
    for name, build in (programs["PICKLED"] | programs["EXPORTED"]).items():
        model, x = build(), torch.randn(6, 8)
        with torch.no_grad():
            results[name] = {"state": model.state_dict(), "input": x, "output": model(x)}
        if name in programs["PICKLED"]:
            torch.save(model, folder / f"{name}.pickled.pt")
            results[name]["layers"] = layers(model)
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
