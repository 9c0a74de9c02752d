from pathlib import Path

import pytest

from checks.layers import faults_in


@pytest.mark.parametrize(
    ("root", "suffix", "line"),
    [
        ("csrc/ops", ".h", '#include "ops/{}/file.h"'),
        ("package", ".py", "from package.{} import file"),
        ("package", ".py", "def late():\n    from ..{}.file import name"),
    ],
)
def test_only_a_use_of_a_lower_folder_passes(root, suffix, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for own, used in {"low": "left", "left": "right", "right": "low", "new": "low"}.items():
        Path(root, own).mkdir(parents=True)
        Path(root, own, f"file{suffix}").write_text(line.format(used))
    faults = faults_in(root, ["low", "left right"])
    assert [Path(fault.split(":")[0]).parent.name for fault in faults] == ["left", "low", "new"]
