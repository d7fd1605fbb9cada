"""The configuration of `select`."""

from pydantic import Field

from video_opd.config.groups import SamplingOptions, SelectionOptions, StudentOptions, TeacherOptions
from video_opd.config.model import ModelOptions
from video_opd.config.settings import Part, Settings, UserPath, composed


@composed
class SelectConfig(Settings):
    out: UserPath = Field(description="The JSON Lines file to write.")
    count: int = Field(2500, gt=0, description="Samples to choose.")

    basics = Part(StudentOptions)
    selection = Part(SelectionOptions)
    teachers = Part(TeacherOptions)
    sampling = Part(SamplingOptions)
    model = Part(ModelOptions)

    def _check_fit(self) -> None:
        self.selection.check_teachers(self.teachers)
