"""The command line's `ground`, with a scripted model."""

import pytest
from scripted import ScriptedModel, model_set, write_video

LOAD_MODEL = "video_opd.labelling.prediction_job.load_model"


@pytest.fixture
def ground(footage, cli, tmp_path, monkeypatch):
    """Return a function that runs `ground` in a folder with a.mp4, which is red from 2 to 4 s.

    A scripted model answers in the searcher's place. With `model=None`, none may be loaded.
    """
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mp4", "..rr..b.")
    default_model = ScriptedModel(window=8)

    def ground(*arguments, model=default_model):
        def load_model(files, options):
            assert model, "No model may be loaded."
            return model_set(model)

        monkeypatch.setattr(LOAD_MODEL, load_model)
        return cli("ground", *arguments, "--model", footage.model)

    return ground
