"""Loading the package, and the examples."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import run_python

import torch_ext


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
    assert "pip install --no-build-isolation" in error


def test_train_gpt_tracks_the_stock_layers(device):
    process = run_python(f"""
        from examples.train_gpt import main
        main("--device {device} --size small --steps 30 --layers both".split())
    """)
    assert process.returncode == 0, process.stderr
    ours, stock = map(float, re.findall(r"final loss ([\d.]+)", process.stdout))
    assert ours < 3.3
    assert ours == pytest.approx(stock, rel=0.02)


def test_graph_attention_learns(device):
    process = run_python(f"""
        from examples.graph_attention import main
        main("--device {device} --steps 100".split())
    """)
    assert process.returncode == 0, process.stderr
    assert float(re.findall(r"accuracy ([\d.]+)", process.stdout)[-1]) > 0.8
