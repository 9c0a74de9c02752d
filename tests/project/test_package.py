"""Loading the package, and the examples."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_ext
from tests.helpers.products import count_products
from tests.helpers.support import ROOT, run_python


@pytest.mark.parametrize("build", [{"torch": "2.3.0"}, {"cuda": "9.0"}, None])
def test_a_library_for_another_torch_gives_the_rebuild_command(tmp_path, build):
    package = Path(shutil.copytree(Path(torch_ext.__file__).parent, tmp_path / "torch_ext"))
    record = package / "_build.json"
    if build is None:
        record.unlink()
    else:
        record.write_text(json.dumps(json.loads(record.read_text()) | build))
    error = run_python("import torch_ext", cwd=tmp_path).stderr
    assert "ImportError" in error
    assert "pip install --no-deps --force-reinstall" in error


def test_an_unbuilt_checkout_says_that_it_hides_the_installed_package(tmp_path):
    for name in ("torch_ext", "build_support"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    assert "Run Python from another folder" in run_python("import torch_ext", cwd=tmp_path).stderr


def test_the_self_check_passes():
    report = subprocess.check_output([sys.executable, "-m", "torch_ext"], cwd=ROOT, text=True)
    assert torch.__version__ in report
    assert re.search(r"GPU kernels: (none|CUDA [\d.]+ for ((sm|compute)_\w+(, )?)+)\n", report)
    assert report.count(" ok") == 4 * (1 + torch.cuda.device_count())


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_libtorch_example(tmp_path):
    torch_root = f"-DTORCH_ROOT={torch.__path__[0]}"
    subprocess.check_call(["cmake", "-S", ROOT / "examples/libtorch", "-B", tmp_path, torch_root])
    subprocess.check_call(["cmake", "--build", tmp_path])
    library = next(Path(torch_ext.__path__[0]).glob("_C*.so"))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    output = subprocess.check_output([tmp_path / "main", library], text=True)
    assert output == f"on {device}: sum 128, gradient 4\n"


PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_snippets_in_the_docs_run(page):
    """The snippets of a page are one script."""
    process = run_python("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    assert process.returncode == 0, process.stderr


def test_train_gpt_tracks_the_stock_layers(device):
    process = run_python(f"""
        from examples.train_gpt import main
        main("--device {device} --size small --steps 30 --layers all".split())
    """)
    assert process.returncode == 0, process.stderr
    ours, fp8, stock = map(float, re.findall(r"final loss ([\d.]+)", process.stdout))
    assert ours < 3.3
    assert fp8 == pytest.approx(ours, rel=0.01)
    assert fp8 != ours
    assert ours == pytest.approx(stock, rel=0.02)


def test_graph_attention_learns(device):
    process = run_python(f"""
        from examples.graph_attention import main
        main("--device {device} --steps 100".split())
    """)
    assert process.returncode == 0, process.stderr
    assert float(re.findall(r"accuracy ([\d.]+)", process.stdout)[-1]) > 0.8


@pytest.mark.parametrize("options", ["", "--mixture --repeat"])
def test_finetune_llama_tracks_the_stock_layers(device, options, capsys, monkeypatch, request):
    from examples.finetune_llama import EXPERTS, main

    # Every token goes to every expert, so that rounding cannot change its route.
    monkeypatch.setattr("examples.finetune_llama.EXPERTS_PER_TOKEN", EXPERTS)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    with count_products() as products:
        main(f"--device {device} --size small --steps 1 {options}".split())
    assert products.count > 0
    assert (products.mixtures > 0) == bool(options)
    capsys.readouterr()
    main(f"--device {device} --size small --steps 20 --compare {options}".split())
    output = capsys.readouterr().out
    assert ("the same bits" in output) == bool(options)
    rows = re.findall(r"^ *\d+ +([\d.]+) +([\d.]+) ", output, re.MULTILINE)
    stock, ours = ([float(loss) for loss in curve] for curve in zip(*rows, strict=True))
    assert ours[-1] < 0.75 * ours[0]
    assert ours == pytest.approx(stock, rel=0.02)


@pytest.mark.parametrize("option", ["--lora", "--qlora"])
def test_finetune_llama_tracks_peft(device, option, capsys, tmp_path):
    if option == "--qlora":
        pytest.importorskip("bitsandbytes")
    from examples.finetune_llama import main

    main(f"--device {device} --size small --steps 20 --compare --save {tmp_path} {option}".split())
    output = capsys.readouterr().out
    rows = re.findall(r"^ *\d+ +([\d.]+) +([\d.]+) ", output, re.MULTILINE)
    stock, ours = ([float(loss) for loss in curve] for curve in zip(*rows, strict=True))
    assert ours[-1] < 0.95 * ours[0]
    assert ours == pytest.approx(stock, rel=0.01)
    trained, loaded = map(
        float, re.search(r"adapter: (.*), in a stock model: (.*)", output).groups()
    )
    assert trained < 0.95 * ours[0]
    assert loaded == pytest.approx(trained, rel=0.01)
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_post_training_tracks_trl(device, capsys):
    pytest.importorskip("trl")
    from examples.post_train import main

    main(["--device", device, "--steps", "3"])
    output = capsys.readouterr().out
    rows = [line.split() for line in output.splitlines() if re.match(r" +\d+ ", line)]
    assert len(rows) == 6
    assert [float(row[2]) for row in rows] == pytest.approx(
        [float(row[1]) for row in rows], rel=0.02
    )
    assert float(rows[3][2]) == pytest.approx(0.6931, abs=1e-4)
    assert len(re.findall(r"stock: [\d,]+ tokens/s, converted: [\d,]+ tokens/s", output)) == 2
