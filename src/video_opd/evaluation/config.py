"""The configuration of `eval`."""

from video_opd.config.groups import RowOptions
from video_opd.config.model import InferenceOptions
from video_opd.config.settings import Part, composed


@composed
class EvalOptions(InferenceOptions):
    rows = Part(RowOptions)
