"""Random windows: a video is shown from a random time on, so that its moments come at other times."""

from collections.abc import Iterable
from random import Random

from video_opd.data.samples import Sample
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.inference.model_set import ModelSet
from video_opd.objectives.method import Method
from video_opd.processing.time_shift import cyclic_shifts


class Draw(list[Sample]):
    """A video's samples in one step. Videos load ahead of their step, so each brings its seed along."""

    def __init__(self, samples: Iterable[Sample], seed: str) -> None:
        super().__init__(samples)
        self.seed = seed


def load_for_step(
    models: ModelSet, method: Method, share: float, samples: list[Sample]
) -> LoadedVideo:
    assert isinstance(samples, Draw)
    rng = Random(f"{samples.seed} {samples[0].key}")

    def move(video: LoadedVideo) -> LoadedVideo:
        """A sample whose moment the window cuts in two sits the step out. No window is taken that would leave none."""
        windows = cyclic_shifts(
            video.videos[models.student], models.student.prompt_builder.geometry.temporal_patch_size
        )
        windows = [window for window in windows if any(window.holds(s.target) for s in samples)]
        return video.window(rng.choice(windows)) if windows else video

    teachers = any(
        objective.scored_by == "teacher" and objective.teaches(s)
        for objective in method.objectives
        for s in samples
    )
    return models.load(
        samples, teachers=teachers, train=True, move=move if rng.random() < share else None
    )
