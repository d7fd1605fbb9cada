"""`doctor` describes the machine, checks the fast paths anew, and says what to install."""

import json

import pytest
import quick
import torch

from video_opd.diagnosis import doctor
from video_opd.engine import self_check
from video_opd.models import kernels

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def real_check(monkeypatch, tmp_path):
    monkeypatch.setattr(self_check, "_checked", quick.REAL_SELF_CHECK)
    monkeypatch.setenv("VIDEO_OPD_CACHE", str(tmp_path))


@pytest.fixture
def diagnose(cli):
    return lambda *flags: json.loads(cli("doctor", "--json", "--device", "cpu", *flags).out)


def fail_to_compile(_function):
    raise RuntimeError("no C++ compiler")


def test_json_has_the_device_the_versions_the_codecs_and_the_fast_paths(diagnose):
    diagnosis = diagnose()

    assert diagnosis["device"] == "cpu"
    assert torch.__version__.startswith(diagnosis["versions"]["torch"])
    assert diagnosis["codecs"]["H.264"]
    assert diagnosis["fast_paths"]["shared_prefix"] == {"status": "ok", "reason": ""}
    assert diagnosis["fast_paths"]["compiled_rope"]["status"] == "unavailable"


def test_a_missing_compiler_is_named_with_what_to_install(cli, monkeypatch):
    monkeypatch.setattr(kernels, "compiled", fail_to_compile)
    monkeypatch.setattr(doctor, "c_compiler", lambda: None)

    result = cli("doctor", "--compile")

    assert result.code == 0
    assert "failed: RuntimeError: no C++ compiler" in result.out
    assert "install a C compiler" in result.out


def test_a_repair_is_noticed_though_the_failure_was_remembered(diagnose, monkeypatch):
    monkeypatch.setattr(kernels, "compiled", fail_to_compile)
    diagnose("--compile")
    monkeypatch.setattr(kernels, "compiled", lambda function: function)

    assert diagnose("--compile")["fast_paths"]["compiled_rope"]["status"] == "ok"


def test_a_model_with_no_fast_path_is_told_why(diagnose, random_model):
    diagnosis = diagnose("--model", random_model("llava_onevision"))

    assert "llava_onevision" in diagnosis["fast_paths"]["shared_prefix"]["reason"]


def test_a_wrong_model_is_a_users_mistake(cli, tmp_path):
    assert cli("doctor", "--model", tmp_path / "missing").code == 2
