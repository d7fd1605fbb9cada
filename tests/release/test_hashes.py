"""The hashes that d14435f stored of large inputs still match them, though it read only a part."""

from random import Random

from video_opd.storage.migrations import is_same_hash
from video_opd.storage.model_folder import weights_hash
from video_opd.video.fingerprints import fingerprint


def test_a_large_video_is_recognised(tmp_path):
    (tmp_path / "a.mp4").write_bytes(Random(0).randbytes(1 << 20))
    assert is_same_hash(fingerprint(tmp_path / "a.mp4"), "e61389d3e27905ef7c4b30a3")


def test_a_folder_of_frames_is_recognised(tmp_path):
    for index in range(40):
        (tmp_path / f"{index}.png").write_text(str(index))
    assert is_same_hash(fingerprint(tmp_path), "d6b983430baa9ca0c9797f94")


def test_a_large_model_is_recognised(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "merges.txt").write_text("a b")
    (tmp_path / "model.safetensors").write_bytes(Random(0).randbytes(20 << 20))
    assert is_same_hash(weights_hash(str(tmp_path)), "d57a24db366065d6")
