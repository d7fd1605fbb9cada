"""The command line in real processes. They are forks, since importing torch takes longer than a small run."""

import importlib
import multiprocessing
import os
import pkgutil
import runpy
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from video_opd.cli import main
from video_opd.distributed import launch as environment

# A fork is safe only on Linux, and before CUDA has started.
_context = multiprocessing.get_context(
    "fork" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn"
)


def no_report():
    return mock.patch("video_opd.cli.commands._report")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(*arguments, ranks=1, fault=None):
    """`fault` is (function, n, what): at the last rank's n-th call of it, a signal to send, an error to raise
    or a dict to return."""
    world = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with tempfile.TemporaryDirectory() as logs:
        jobs = [
            _context.Process(
                target=_main,
                args=(
                    [*map(str, arguments)],
                    world | {"RANK": str(rank)},
                    logs,
                    fault if rank == ranks - 1 else None,
                ),
            )
            for rank in range(ranks)
        ]
        for job in jobs:
            job.start()
        for job in jobs:
            job.join(120)
        hung = [job.kill() for job in jobs if job.is_alive()]
        out, err = (
            "".join(path.read_text() for path in sorted(Path(logs).glob(f"*.{fd}")))
            for fd in (1, 2)
        )
    if hung:
        pytest.fail(f"A rank hangs:\n{err}")
    return SimpleNamespace(codes=[job.exitcode for job in jobs], out=out, err=err)


def finish(*arguments, **how):
    done = launch(*arguments, **how)
    assert set(done.codes) == {0}, done.err
    return done


def torchrun(*arguments):
    """The real torchrun, with two ranks. Returns its exit code and what they printed."""
    with tempfile.TemporaryDirectory() as logs:
        start = [
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
            "--start-method=fork",
        ]
        job = _context.Process(
            target=_torchrun, args=([*start, "--run-path", __file__, logs, *map(str, arguments)],)
        )
        job.start()
        job.join(120)
        job.kill()
        return job.exitcode, "".join(path.read_text() for path in Path(logs).glob("*.1"))


def _torchrun(arguments):
    importlib.import_module("torch.distributed.run").main(arguments)


def _main(arguments, world, logs, fault):
    os.environ.update(
        world,
        CUDA_VISIBLE_DEVICES="",
        GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
    )
    importlib.reload(environment)
    torch.set_num_threads(1)
    for fd in (1, 2):
        os.dup2(os.open(f"{logs}/{os.environ['RANK']}.{fd}", os.O_WRONLY | os.O_CREAT), fd)
    sys.stdout, sys.stderr = (os.fdopen(fd, "w", buffering=1, closefd=False) for fd in (1, 2))
    if fault:
        _plant(*fault)
    with no_report():
        main(arguments)


class Forked:
    """Stands in for the benchmark's `Popen` of `python -m MODULE`."""

    def __init__(self, command, env, **_):
        reading, writing = os.pipe()
        self.args, self.stdin = command, os.fdopen(writing, "wb", buffering=0)
        self._job = multiprocessing.get_context("fork").Process(
            target=self._run, args=(env, reading)
        )
        self._job.start()
        os.close(reading)

    def _run(self, env, reading):
        self.stdin.close()
        os.environ.update(env)
        sys.stdin, sys.argv = os.fdopen(reading), self.args[2:]
        runpy.run_module(self.args[2], run_name="__main__")

    def communicate(self):
        self.stdin.close()
        self._job.join(120)


def _plant(function, at, what):
    owner, _, name = f"video_opd.{function}".rpartition(".")
    owner = pkgutil.resolve_name(owner)
    original, calls = getattr(owner, name), []

    def faulty(*arguments, **named):
        calls.append(1)
        if len(calls) == at:
            if isinstance(what, BaseException):
                raise what
            if isinstance(what, dict):
                return what
            os.kill(os.getpid(), what)
        return original(*arguments, **named)

    setattr(owner, name, faulty)


if __name__ == "__main__":  # as a rank of `torchrun`
    with suppress(SystemExit):
        _main(sys.argv[2:], {}, sys.argv[1], None)
