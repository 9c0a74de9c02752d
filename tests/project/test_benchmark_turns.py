"""Benchmark processes that share a GPU."""

import os
import sys

import pytest

from benchmarks.steps.jobs.turns import take_turns
from tests.helpers.support import ROOT

WORKER = """
import os, time
from pathlib import Path
import psutil
from benchmarks.steps.jobs.turns import serve

def work(task, turns):
    kind, folder = task[0], Path(task[1])
    mine = folder / str(os.getpid())
    if kind == "raises":
        raise ValueError("no such\\nkernel")
    if kind == "dies":
        print("last words", flush=True)
        os._exit(1)
    if kind == "hangs alone":
        turns.be_alone()
    if kind.startswith("hangs"):
        time.sleep(600)
    if kind == "holds":
        turns.reserve(6)
        mine.touch()
        time.sleep(0.2)
        holders = len(list(folder.iterdir()))
        mine.unlink()
        return {"holders": holders}
    if kind == "busy":
        mine.touch()
        while mine.exists():
            time.sleep(0.01)
    if kind == "timed":
        while not (others := list(folder.iterdir())):
            time.sleep(0.01)
        turns.be_alone()
        while psutil.Process(int(others[0].name)).status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        others[0].unlink()
    return {"finished": True}

serve(work)
"""


def run(kinds, folder, memory=10, timeout=60):
    tasks = [(kind, str(folder)) for kind in kinds]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    options = {"processes": 3, "memory": memory, "timeout": timeout}
    outcomes = take_turns([sys.executable, "-c", WORKER], environment, tasks, **options)
    return [(task[0], outcome) for task, outcome in outcomes]


def test_the_others_stand_while_one_is_timed_and_then_go_on(tmp_path):
    outcomes = run(["busy", "timed"], tmp_path)
    assert [(kind, outcome.get("finished")) for kind, outcome in outcomes] == [
        ("timed", True),
        ("busy", True),
    ]


@pytest.mark.parametrize("memory", [10, 5])
def test_reservations_that_do_not_fit_together_take_turns(tmp_path, memory):
    assert [outcome["holders"] for _, outcome in run(["holds"] * 4, tmp_path, memory)] == [1] * 4


def test_a_failure_is_recorded_and_stops_no_other(tmp_path):
    outcomes = dict(run(["raises", "dies", "plain"], tmp_path))
    assert outcomes["raises"]["error"] == "ValueError: no such kernel"
    assert "Traceback" in outcomes["raises"]["log"]
    assert outcomes["dies"]["error"] == "its process died"
    assert outcomes["dies"]["log"] == "last words\n"
    assert outcomes["plain"]["finished"]


@pytest.mark.parametrize("kind", ["hangs", "hangs alone"])
def test_a_worker_that_hangs_is_ended(tmp_path, kind):
    ((_, outcome),) = run([kind], tmp_path, timeout=1)
    assert outcome["error"] == "it ran out of time"
