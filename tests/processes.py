"""The command line in real processes.

They are forks, since importing torch takes longer than a small run.
"""

import importlib
import itertools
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
import sklearn.metrics  # noqa: F401  (or each fork that scores would take a second to import it)
import torch

from video_opd.cli import main
from video_opd.distributed import launch as launch_module

_LOOPBACK = "127.0.0.1"
_TIMEOUT_SECONDS = 120
_STDOUT = 1
_STDERR = 2

# A fork is safe only on Linux, and before CUDA has started.
_CAN_FORK = sys.platform == "linux" and not torch.cuda.is_available()
_context = multiprocessing.get_context("fork" if _CAN_FORK else "spawn")


def no_report():
    """Return a context in which commands write no report, which takes longer than a small run."""
    return mock.patch("video_opd.cli.commands._report")


def free_port():
    """Return a port of the loopback interface that nothing listens on."""
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return probe.getsockname()[1]


def launch(*arguments, ranks=1, fault=None, nodes=()):
    """Run a command on some ranks, and return their exit `codes`, and their `out` and `err`.

    `fault` is (function, n, what), with the function's dotted name inside video_opd. At the last
    rank's n-th call of it, `what` is a signal to send, an error to raise or a dict to return.

    `nodes` gives each rank the folder of its node, where it works and keeps its caches. "{node}" in
    an argument stands for that folder. `errs` has each rank's standard error by itself.
    """
    command = [str(argument) for argument in arguments]
    ranks = len(nodes) or ranks
    shared_variables = {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(nodes.count(nodes[0]) if nodes else ranks),
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(free_port()),
    }

    with tempfile.TemporaryDirectory() as logs:
        processes = []
        for rank in range(ranks):
            variables = shared_variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            if nodes:
                variables |= _variables_of_node(nodes[rank])
                variables["LOCAL_RANK"] = str(nodes[:rank].count(nodes[rank]))
            own_fault = fault if rank == ranks - 1 else None
            process = _context.Process(target=_run_rank, args=(command, variables, logs, own_fault))
            process.start()
            processes.append(process)

        for process in processes:
            process.join(_TIMEOUT_SECONDS)
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()

        out = _read_logs(logs, _STDOUT)
        err = _read_logs(logs, _STDERR)
        errs = [path.read_text() for path in sorted(Path(logs).glob(f"*.{_STDERR}"))]

    if hung:
        pytest.fail(f"A rank hangs:\n{err}")
    codes = [process.exitcode for process in processes]
    return SimpleNamespace(codes=codes, out=out, err=err, errs=errs)


def finish(*arguments, **how):
    """Run a command as `launch` does, and check that every rank succeeds."""
    result = launch(*arguments, **how)
    assert set(result.codes) == {0}, result.err
    return result


def torchrun(*arguments):
    """Run a command on two ranks under the real torchrun. Return its exit code and their output."""
    with tempfile.TemporaryDirectory() as logs:
        command = [
            "--nproc-per-node=2",
            f"--master-addr={_LOOPBACK}",
            f"--master-port={free_port()}",
            "--start-method=fork",
            "--run-path",
            __file__,  # each rank runs the end of this file
            logs,
        ]
        command += [str(argument) for argument in arguments]

        process = _context.Process(target=_run_torchrun, args=(command,))
        process.start()
        process.join(_TIMEOUT_SECONDS)
        process.kill()
        return process.exitcode, _read_logs(logs, _STDOUT)


def torchrun_on_nodes(*arguments, nodes):
    """Run a command under a real torchrun in each of these folders, as `launch` describes them."""
    port = free_port()
    with tempfile.TemporaryDirectory() as logs:
        agents = []
        for number, node in enumerate(nodes):
            command = [
                f"--nnodes={len(nodes)}",
                f"--node-rank={number}",
                f"--master-addr={_LOOPBACK}",
                f"--master-port={port}",
                "--start-method=fork",
                "--run-path",
                __file__,
                logs,
            ]
            command += [str(argument) for argument in arguments]

            agent = _context.Process(target=_run_torchrun, args=(command, _variables_of_node(node)))
            agent.start()
            agents.append(agent)

        for agent in agents:
            agent.join(_TIMEOUT_SECONDS)
            agent.kill()
        return _read_logs(logs, _STDERR)


class Forked:
    """Stands in for the benchmark's `Popen` of `python -m MODULE`."""

    def __init__(self, command, env, **_):
        read_end, write_end = os.pipe()
        self.args = command
        self.stdin = os.fdopen(write_end, "wb", buffering=0)

        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._run, args=(env, read_end))
        self._process.start()
        os.close(read_end)

    def communicate(self):
        """Close the process's input, and wait for it to end."""
        self.stdin.close()
        self._process.join(_TIMEOUT_SECONDS)

    def _run(self, env, read_end):
        # With the fork's own copy of the write end open, its input would never end.
        self.stdin.close()
        sys.stdin = os.fdopen(read_end)
        os.environ.update(env)

        _python, _flag, module, *arguments = self.args
        sys.argv = [module, *arguments]
        runpy.run_module(module, run_name="__main__")


def _variables_of_node(folder):
    """Return the variables that give a process a working folder and caches of its own."""
    return {
        "NODE_FOLDER": str(folder),
        "HOME": str(folder),
        "VIDEO_OPD_CACHE": str(folder / "cache"),
    }


def _run_torchrun(command, variables=()):
    os.environ.update(variables)
    importlib.import_module("torch.distributed.run").main(command)


def _run_rank(command, variables, logs, fault):
    """Run the command line as one rank, on the CPU, with its output in the folder `logs`."""
    loopback_interface = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(variables, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME=loopback_interface)
    node_folder = os.environ.get("NODE_FOLDER")
    if node_folder:
        os.chdir(node_folder)
        command = [argument.replace("{node}", node_folder) for argument in command]

    # That module reads the rank when it is imported, which was before the fork.
    importlib.reload(launch_module)
    torch.set_num_threads(1)

    sys.stdout = _redirect(_STDOUT, logs)
    sys.stderr = _redirect(_STDERR, logs)
    if fault:
        _plant_fault(*fault)
    with no_report():
        main(command)


def _redirect(descriptor, logs):
    """Send a file descriptor to this rank's log, so that a crash's output is kept too."""
    log = os.open(f"{logs}/{os.environ['RANK']}.{descriptor}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, descriptor)
    return os.fdopen(descriptor, "w", buffering=1, closefd=False)


def _read_logs(logs, descriptor):
    """Return what all ranks wrote to one file descriptor, in the order of the ranks."""
    paths = sorted(Path(logs).glob(f"*.{descriptor}"))
    return "".join(path.read_text() for path in paths)


def _plant_fault(function, faulty_call, what):
    """Replace a function with one that misbehaves at one call, as `launch` describes."""
    owner_name, _, name = f"video_opd.{function}".rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    original = getattr(owner, name)
    call_numbers = itertools.count(1)

    def faulty(*arguments, **keywords):
        if next(call_numbers) == faulty_call:
            if isinstance(what, BaseException):
                raise what
            if isinstance(what, dict):
                return what
            os.kill(os.getpid(), what)
        return original(*arguments, **keywords)

    setattr(owner, name, faulty)


if __name__ == "__main__":  # as a rank of `torchrun`, which has set the variables
    with suppress(SystemExit):
        _run_rank(command=sys.argv[2:], variables={}, logs=sys.argv[1], fault=None)
