"""The benchmarks' family `jobs` on tiny models, and the report."""

import copy
import json
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks.report import __main__ as report
from benchmarks.steps.jobs import race
from benchmarks.steps.jobs.building import make_batch, stock_model
from benchmarks.steps.jobs.catalog import JOBS
from benchmarks.steps.jobs.contenders import CONTENDERS, compiled_loss, entries, own_loss
from benchmarks.steps.jobs.standings import standing_of
from tests.helpers.support import ROOT

SIZES = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
LOSSES = [12.0, 11.0, 10.0]


def tiny(name):
    job = replace(JOBS[name], batch=2, context=16).resized(**SIZES)
    return job.resized(num_experts=16, moe_intermediate_size=32) if "moe" in name else job


def outcome(milliseconds, losses=LOSSES):
    return {"microseconds": 1000 * milliseconds, "peak_bytes": 2**30, "losses": losses}


def test_a_race_saves_each_run_and_repeats_none(device, monkeypatch):
    monkeypatch.setitem(CONTENDERS, "liger", replace(CONTENDERS["liger"], needs="not_a_package"))
    runs, saved = {}, []
    options = {"jobs": {"chat": tiny("chat")}, "device": device, "processes": 2, "timeout": 600}

    def run(*contenders):
        def save():
            saved.append(copy.deepcopy(runs))

        return list(race.race(["chat"], runs, save, contenders=contenders, **options))

    (result,) = run("pytorch", "liger", "one-line")
    assert result.microseconds.keys() == {"pytorch", "ours"}
    assert runs["chat"]["liger"] == {"error": "`not_a_package` is not installed"}
    assert [len(each["chat"]) for each in saved] == [1, 2, 3]
    assert run("pytorch", "one-line") == [result]
    assert len(saved) == 3
    runs["chat"]["one-line"]["losses"][2] *= 1.01
    with pytest.raises(AssertionError, match="chat, one-line: its losses are"):
        run("pytorch", "one-line")


@pytest.mark.parametrize("name", ["llama-8b", "qwen3-moe", "chat"])
def test_the_experts_loss_is_the_models_own(name, monkeypatch):
    monkeypatch.setattr("torch.compile", lambda function, **options: function)
    job = tiny(name)
    ours, stock = (
        loss(stock_model(job, "cpu"), *make_batch(job, "cpu"))().item()
        for loss in (compiled_loss, own_loss)
    )
    assert ours == pytest.approx(stock, rel=1e-5)


def test_only_what_a_job_changes_runs_again():
    owners = entries("llama-1b-fp8", JOBS)
    shared = [name for name, owner in owners.items() if owner == "llama-1b"]
    assert shared == ["pytorch", "liger", "expert"]
    assert [name for name in JOBS if "torchao" in entries(name, JOBS)] == list(JOBS)[-2:]
    assert all(
        ("unsloth" in entries(name, JOBS)) == (job.lora and "moe" not in name)
        for name, job in JOBS.items()
    )


@pytest.mark.parametrize(
    ("stock", "wrong"),
    [
        (LOSSES, [12.0, 11.0, 10.05]),
        (LOSSES, [12.05, 11.0, 10.0]),
        (LOSSES, [12.0, float("nan"), 10.0]),
        ([12.0, 11.99, 11.98], [12.0, 12.0, 12.0]),
    ],
)
def test_a_fast_wrong_run_does_not_count(stock, wrong):
    runs = {"pytorch": outcome(9, stock), "expert": outcome(5, stock), "liger": outcome(1, wrong)}
    standing = standing_of("short", JOBS, {"short": runs})
    assert standing.fastest(ours=False) == "expert"
    assert standing.faults["liger"].startswith("its losses are")


def test_fp8_is_held_to_its_recipe():
    runs = {
        "recipe": {"losses": [12.0, 11.2, 10.2]},
        "one-line": outcome(1, [12.0, 11.25, 10.4]),
    }
    both = {"llama-1b": {"pytorch": outcome(9)}, "llama-1b-fp8": runs}
    assert list(standing_of("llama-1b-fp8", JOBS, both).counted) == ["pytorch", "one-line"]
    runs["one-line"] = outcome(1)
    assert list(standing_of("llama-1b-fp8", JOBS, both).counted) == ["pytorch"]
    runs["one-line"] = outcome(1, runs.pop("recipe")["losses"])
    assert list(standing_of("llama-1b-fp8", JOBS, both).counted) == ["pytorch"]


@pytest.fixture
def write_report(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.setattr(report, "ROOT", tmp_path)

    def write(*contents):
        paths = [tmp_path / f"{i}.json" for i in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_text(json.dumps({"gpu": "G", "torch": "2", "families": {}} | content))
        monkeypatch.setattr("sys.argv", ["report", *map(str, paths)])
        report.main()
        return [(tmp_path / name).read_text() for name in ("README.md", "docs/benchmarks.md")]

    return write


def test_the_report_names_the_fastest_peer_and_leaves_other_tables(write_report, tmp_path):
    first = {"pytorch": outcome(200), "expert": {"error": "gone"}, "one-line": outcome(160)}
    second = {"expert": outcome(80), "liger": {"error": "no room"}}
    readme, page = write_report({"runs": {"short": first}}, {"runs": {"short": second}})
    ours, peer = "160 / 1.0", "80 / 1.0, compiled layers"
    assert f"| Qwen3 0.6B on 512 tokens | 200 / 1.0 | {ours} | {peer} |" in readme
    assert "| 160 / 1.0 | 0.50 |" in page
    assert "- `liger` does not count for `short`: no room." in page
    chart = ElementTree.parse(tmp_path / "docs/steps.svg")
    assert "compiled layers" in chart.getroot().itertext()
    generated = re.compile(r"<!-- generated jobs -->.*?<!-- end -->", re.DOTALL)
    for name, text in [("README.md", readme), ("docs/benchmarks.md", page)]:
        assert generated.sub("", text) == generated.sub("", (ROOT / name).read_text())


def test_the_report_of_one_family_changes_only_its_table(write_report):
    times = {"ours": 1, "compile": 2}
    cases = [
        {"name": f"n {part}", "microseconds": times, "ratio": ratio, "peak_bytes": {}}
        for part, ratio in [("forward", 2), ("forward", 8), ("training", 3)]
    ]
    readme, page = write_report({"families": {"gather": {"cases": cases}}})
    assert "is 4.00 for forward, 3.00 for training." in page
    assert "| n training | 1 | 2 | 3.00 |" in page
    assert readme == (ROOT / "README.md").read_text()
    generated = re.compile(r"<!-- generated gather -->.*?<!-- end -->", re.DOTALL)
    assert generated.sub("", page) == generated.sub("", (ROOT / "docs/benchmarks.md").read_text())


def test_a_family_of_products_changes_only_its_row(write_report):
    cases = [{"microseconds": {"ours": 1, "cublas": 2}}]
    families = {"deep": {"cases": cases, "geometric_mean": 7, "worst": 5}}
    with pytest.raises(SystemExit, match="another setting"):
        write_report({"families": families})
    before = (ROOT / "docs/benchmarks.md").read_text()
    gpu, torch = re.search(r"Measured on (.+), PyTorch (.+)\.", before).groups()
    _, page = write_report({"families": families, "gpu": gpu, "torch": torch})
    (changed,) = set(page.splitlines()) - set(before.splitlines())
    assert changed == "| `deep` | bf16; a small result or a long K | cublas | 7.00 | 5.00 |"
    assert len(page.splitlines()) == len(before.splitlines())
