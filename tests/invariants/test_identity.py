"""Different content never shares a hash, and so never shares a result."""

from hypothesis import given, settings
from hypothesis import strategies as st

from video_opd.storage.model_folder import weights_hash
from video_opd.video.fingerprints import fingerprint

# Each is far more than its spot check reads.
VIDEO_BYTES = 2 << 20
FRAME_COUNT = 100
WEIGHT_BYTES = 48 << 20


def zeros_with_a_one(path, size, offset=None):
    with path.open("wb") as file:
        file.truncate(size)
        if offset is not None:
            file.seek(offset)
            file.write(b"\1")
    return path


@settings(max_examples=25)
@given(offset=st.integers(0, VIDEO_BYTES - 1))
def test_any_byte_of_a_video_changes_its_fingerprint(offset, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "any_byte.avi"
    before = fingerprint(zeros_with_a_one(path, VIDEO_BYTES))
    assert fingerprint(zeros_with_a_one(path, VIDEO_BYTES, offset)) != before


@settings(max_examples=10)
@given(index=st.integers(0, FRAME_COUNT - 1))
def test_any_frame_of_a_folder_changes_its_fingerprint(index, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    for number in range(FRAME_COUNT):
        (folder / f"{number}.bmp").write_text("grey")
    before = fingerprint(folder)

    (folder / f"{index}.bmp").write_text("blue")
    assert fingerprint(folder) != before


@settings(max_examples=5)
@given(offset=st.integers(0, WEIGHT_BYTES - 1))
def test_any_byte_of_a_models_weights_changes_its_hash(offset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text("{}")
    zeros_with_a_one(folder / "model.safetensors", WEIGHT_BYTES)
    before = weights_hash(str(folder))

    zeros_with_a_one(folder / "model.safetensors", WEIGHT_BYTES, offset)
    assert weights_hash(str(folder)) != before
