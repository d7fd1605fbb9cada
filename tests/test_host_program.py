"""The Python API leaves the program that calls it as it found it."""

import logging
import os
import random
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest

from video_opd import train
from video_opd.utils.signals import defer_signals


def host_state():
    import torch

    return {
        "logging": (logging.root.manager.disable, logging.root.level),
        "our logger": logging.getLogger("video_opd").level,
        "warnings": list(warnings.filters),
        "signals": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "environment": dict(os.environ),
        "random": random.getstate(),
        "numpy": repr(np.random.get_state()),
        "torch": torch.get_rng_state().tolist(),
        "threads": torch.get_num_threads(),
    }


def test_training_on_videos_changes_none_of_the_hosts_settings(demo, footage, tmp_path):
    (tmp_path / "videos").mkdir()
    (tmp_path / "videos" / "a.mp4").symlink_to(demo.video)
    job = {"student": demo.student, "teacher": footage.model, "videos": tmp_path / "videos"}
    job |= {"sets": True, "lora_rank": 2}

    # The first call imports libraries, which add warning filters and variables of their own.
    train(**job, out=tmp_path / "first")

    logging.disable(logging.DEBUG)
    try:
        before = host_state()
        train(**job, out=tmp_path / "second", seed=1)
        assert host_state() == before
    finally:
        logging.disable(logging.NOTSET)


@pytest.mark.slow
def test_importing_draws_no_random_number():
    script = (
        "import random; state = random.getstate(); from video_opd import ground; "
        "assert random.getstate() == state"
    )

    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_hosts_handler_hears_of_a_deferred_signal():
    heard = []
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        with pytest.raises(SystemExit), defer_signals():
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)

    assert heard == [signal.SIGTERM]
