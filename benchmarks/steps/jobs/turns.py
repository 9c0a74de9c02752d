"""Processes that share a GPU: they prepare side by side, and each is timed while the rest stand.

A lock around GPU work would not do. Compiling mixes such work with minutes on the host, and a step
that is bound by the host needs idle cores as well. So the others are stopped by a signal.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

Outcome = dict[str, Any]
LOG_TAIL = 3000


class Turns:
    """A worker's side. Each call returns when its wish is granted."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def reserve(self, size: int) -> None:
        """Gives up the GPU memory that was reserved before."""
        self._ask("reserve", size)

    def be_alone(self) -> None:
        """Lasts until the worker returns."""
        self._ask("alone", None)

    def _ask(self, wish: str, value: object) -> None:
        self.connection.send((wish, value))
        self.connection.recv()


def serve(work: Callable[[Any, Turns], Outcome]) -> None:
    """The main function of a worker."""
    connection = Connection(int(sys.argv[-1]))
    try:
        outcome = work(connection.recv(), Turns(connection))
    except Exception as error:
        traceback.print_exc()
        outcome = {"error": " ".join(f"{type(error).__name__}: {error}".split())[:200]}
    connection.send(("done", outcome))


class Worker:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], task: Any) -> None:
        self.task, self.seconds, self.reserved = task, 0.0, 0
        self.wanted: int | None = None
        self.folder = tempfile.TemporaryDirectory()
        self.log = Path(self.folder.name, "log")
        self.connection, theirs = Pipe()
        self.connection.send(task)
        with theirs, self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder.name,
                env=environment,
                pass_fds=[theirs.fileno()],
                # Signals to its group also reach the compilers that it starts.
                preexec_fn=os.setpgrp,
            )

    def send_signal(self, number: int) -> None:
        os.killpg(self.process.pid, number)

    def grant(self) -> None:
        # One that has died meanwhile is found by `receive`.
        with suppress(ConnectionError):
            self.connection.send(None)

    def receive(self, timeout: float = 0) -> tuple[str, Any]:
        try:
            if not self.connection.poll(timeout):
                return "done", {"error": "it ran out of time"}
            wish, value = self.connection.recv()
        except (EOFError, ConnectionError):
            return "done", {"error": "its process died"}
        return wish, value

    def close(self) -> str:
        """Returns the end of its output, once its memory is free."""
        self.send_signal(signal.SIGKILL)
        self.process.wait()
        self.connection.close()
        with self.folder:
            return self.log.read_text(errors="replace")[-LOG_TAIL:]


def grant_memory(workers: Sequence[Worker], memory: int) -> None:
    """Oldest first. What is too large for the GPU may still try it, alone."""
    for worker in workers:
        held = sum(other.reserved for other in workers)
        if worker.wanted is not None and (not held or held + worker.wanted <= memory):
            worker.reserved, worker.wanted = worker.wanted, None
            worker.grant()


def run_alone(worker: Worker, workers: Sequence[Worker], timeout: float) -> tuple[str, Any]:
    with ExitStack() as stopped:
        for other in workers:
            if other is not worker:
                other.send_signal(signal.SIGSTOP)
                stopped.callback(other.send_signal, signal.SIGCONT)
        worker.grant()
        return worker.receive(timeout)


def take_turns(
    command: Sequence[str],
    environment: Mapping[str, str],
    tasks: Sequence[Any],
    *,
    processes: int,
    memory: int,
    timeout: float,
) -> Iterator[tuple[Any, Outcome]]:
    """Runs `command`, which calls `serve`, for each task. A failure's outcome has an `error`.

    `timeout` is in seconds for each worker, and leaves out the time that it waits or stands.
    """
    pending = list(tasks)
    workers: list[Worker] = []
    try:
        while pending or workers:
            while pending and len(workers) < processes:
                workers.append(Worker(command, environment, pending.pop(0)))
            grant_memory(workers, memory)
            start = time.monotonic()
            ready = wait([worker.connection for worker in workers], timeout=1)
            elapsed = time.monotonic() - start
            for worker in list(workers):
                worker.seconds += elapsed if worker.wanted is None else 0
                if worker.connection not in ready and worker.seconds < timeout:
                    continue
                wish, value = worker.receive()
                if wish == "alone":
                    wish, value = run_alone(worker, workers, timeout)
                if wish == "reserve":
                    worker.reserved, worker.wanted = 0, value
                    continue
                workers.remove(worker)
                log = worker.close()
                extra = {"log": log} if "error" in value else {}
                yield worker.task, value | {"seconds": round(worker.seconds)} | extra
    finally:
        for worker in workers:
            worker.close()
