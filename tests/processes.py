"""The command line in real processes. They fork from one that has done the slow imports."""

import multiprocessing
import os
import pkgutil
import socket
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["warm"])


def spare_needless_work():
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.PreTrainedConfig.__repr__ = object.__repr__  # a third of loading a tiny model, for an unshown log line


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
                args=([*map(str, arguments)], world | {"RANK": str(rank)}, logs, fault if rank == ranks - 1 else None),
            )
            for rank in range(ranks)
        ]
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # for the server to find `warm`
            for job in jobs:
                job.start()
        for job in jobs:
            job.join(120)
        hung = [job.kill() for job in jobs if job.is_alive()]
        out, err = ("".join(path.read_text() for path in sorted(Path(logs).glob(f"*.{fd}"))) for fd in (1, 2))
    if hung:
        pytest.fail(f"A rank hangs:\n{err}")
    return SimpleNamespace(codes=[job.exitcode for job in jobs], out=out, err=err)


def finish(*arguments, **how):
    done = launch(*arguments, **how)
    assert set(done.codes) == {0}, done.err
    return done


def _main(arguments, world, logs, fault):
    import torch

    from video_opd.cli import main
    from video_opd.progress import console

    os.environ.update(world, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    console.quiet = world["RANK"] != "0"
    torch.set_num_threads(1)
    for fd in (1, 2):
        os.dup2(os.open(f"{logs}/{world['RANK']}.{fd}", os.O_WRONLY | os.O_CREAT), fd)
    if fault:
        _plant(*fault)
    with no_report():
        main(arguments)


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
