"""Code written for a release keeps working, and what it stored opens whole."""

import functools
import json
import re
import runpy
import zipfile

import pytest
import torch
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_leaves

import torch_ext as tx
from tests.helpers.support import ROOT, run_python
from tests.released import record

RELEASES = ROOT / "tests/released"
# They take no tensor or serve only gemm_plan and the tests, so no traced program can hold one.
PLANNER_OPERATORS = (
    *("_choose_light_plan", "_device_can", "_segmented_gemm", "_take_plan_log"),
    "_block_consumer_shapes",
    "_estimate_gemm_times",
    "_estimate_light_times",
    "_rank_light_plans",
    "_shifted_widths",
    "_explain_gemm",
    "_override_gemm",
    "_rank_gemm_plans",
    "_list_gemm_work",
    "_gemm_consumer_shapes",
    "_runs_on_cublas",
)


def each(pattern):
    paths = sorted(RELEASES.glob(f"v*/{pattern}"))
    assert paths, f"no release has {pattern}"
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(RELEASES)))


@functools.cache
def programs_beside(path):
    return runpy.run_path(str(path.with_name("programs.py")))


def results_beside(path, device):
    return torch.load(path.with_name("results.pt"), map_location=device)


def check_results(path, name, model, results):
    """Returns the blocks that ran."""
    output, blocks = record.call(programs_beside(path), name, model, results["input"])
    if name.startswith("fp8") and results["input"].is_cuda:
        # The results are the CPU's. The tensor cores add FP8 products in about 14 bits, so here
        # and there the next quantisation rounds the other way, by 6% of that value.
        for actual, stored in zip(tree_leaves(output), tree_leaves(results["output"]), strict=True):
            assert (actual - stored).norm() <= 2**-7 * stored.norm()
    else:
        torch.testing.assert_close(output, results["output"])
    torch.testing.assert_close(dict(model.state_dict()), dict(results["state"]), rtol=0, atol=0)
    return blocks


def ask_for_fp8_at_every_size(model):
    tx.nn.convert(tx.nn.revert(model[0]))[0].precision = "fp8"


# The changelog's upgrade steps, by the release and the program that needs one.
UPGRADES = {("v2", "fp8_layers"): ask_for_fp8_at_every_size}


@each("programs.py")
def test_programs_load_their_state_dicts_and_give_the_same_results(path, device):
    programs = programs_beside(path)
    for name, results in results_beside(path, device).items():
        model = (programs["PICKLED"] | programs["EXPORTED"])[name]().to(device)
        if upgrade := UPGRADES.get((path.parent.name, name)):
            upgrade(model)
        model.load_state_dict(results["state"])
        check_results(path, name, model, results)


@each("*.pickled.pt")
def test_pickled_models(path, device):
    name = path.name.split(".")[0]
    results = results_beside(path, device)[name]
    model = torch.load(path, map_location=device, weights_only=False)
    assert check_results(path, name, model, results) == results.get("blocks", [])
    for layer, stored in zip(record.layers(model), results["layers"], strict=True):
        assert stored.items() <= layer.items()
    # A tied weight is listed once.
    assert [name for name, _ in model.named_parameters()] == results["parameters"]


@each("*.pt2")
def test_exported_programs(path, device):
    name, program = path.name.split(".")[0], move_to_device_pass(torch.export.load(path), device)
    model, results = program.module(), results_beside(path, device)[name]
    if name in programs_beside(path)["TRACED_FIRST"]:
        # make_fx renames the tensors, and leaves out those that are not used.
        stored = results["state"].values()
        results["state"] = {
            key: next(x for x in stored if torch.equal(x, value))
            for key, value in model.state_dict().items()
        }
    check_results(path, name, model, results)


def test_every_name_that_a_pickle_may_hold_is_in_one():
    found = set()
    for path in RELEASES.glob("v*/*.pickled.pt"):
        found |= set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    assert {name.removeprefix("torch_ext.") for name in found if "torch_ext" in name} == {
        *("nn.Linear", "_conv1d.Conv1D", "_embedding_bag.EmbeddingBag"),
        *("_graph_layers.Linear", "_graph_layers._new_twin"),
        *(f"_swap._new_{kind}" for kind in ("layer", "mlp", "experts", "language_model")),
    }


def test_a_fresh_process_needs_only_the_import():
    process = run_python(f"""
        import pathlib, pytest, torch
        programs = sorted(pathlib.Path({str(RELEASES)!r}).glob("v*/*.pt2"))
        with pytest.raises(RuntimeError):
            torch.export.load(programs[0])
        import torch_ext
        print(len([torch.export.load(path) for path in programs]))
    """)
    assert process.stdout.split() == [str(len(list(RELEASES.glob("v*/*.pt2"))))], process.stderr


@each("*.pt*")
def test_stored_files_name_no_source_file(path):
    with zipfile.ZipFile(path) as archive:
        assert not [
            name for name in archive.namelist() if re.search(rb"\.py\b", archive.read(name))
        ]


def takes_every_call(new, old):
    """For two lists from record.parameters."""
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(new)}
    for position, (name, kind, default) in enumerate(old):
        if name not in now:
            return False
        new_position, new_kind, new_default = now.pop(name)
        keeps_its_place = kind == "KEYWORD_ONLY" or new_position == position
        keeps_its_kind = new_kind in (kind, "POSITIONAL_OR_KEYWORD")
        if not (keeps_its_place and keeps_its_kind and default in (None, new_default)):
            return False
    return all(default or kind.startswith("VAR_") for _, kind, default in now.values())


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        (lambda a, b=1, d=0, *, e=0, c=2: 0, True),
        (lambda a=0, b=1, c=2, **options: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=3: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
    ],
)
def test_what_counts_as_a_compatible_signature(new, is_compatible):
    old = record.parameters(lambda a, b=1, *, c=2: 0)
    assert takes_every_call(record.parameters(new), old) == is_compatible


@each("signatures.json")
def test_signatures(path):
    today = record.public_signatures()
    for name, old in json.loads(path.read_text()).items():
        assert takes_every_call(today[name], old), name


@each("schemas.txt")
def test_operator_schemas(path):
    today = {
        (s.name, s.overload_name): s for s in map(torch._C.parse_schema, record.operator_schemas())
    }
    for old in map(torch._C.parse_schema, path.read_text().splitlines()):
        if not old.name.endswith(PLANNER_OPERATORS):
            new = today[old.name, old.overload_name]
            assert new.is_backward_compatible_with(old), f"{new} was {old}"
