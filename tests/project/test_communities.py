"""The example that trains a converted PyTorch Geometric model."""

import re

import pytest


def test_the_converted_model_matches_the_stock_one_and_repeats_itself(device, capsys):
    pytest.importorskip("torch_geometric")
    from examples.communities import main

    main(f"--device {device} --nodes 1000 --steps 20".split())
    output = capsys.readouterr().out
    stock, _, ours, _ = map(float, re.findall(r"accuracy ([\d.]+)", output))
    assert ours > 0.8
    assert ours == pytest.approx(stock, abs=0.01)
    assert "converted  gives the same bits" in output
