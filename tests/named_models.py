"""Small models under published names, and the prompts that their authors' code gives them."""

import json
import shutil

from video_opd.storage.model_folder import SPEC_FILE

# These are typed in from the authors' repositories, and not read from profiles.yaml.
TIMELENS_PROMPT = (
    "Please find the visual event described by the sentence '{query}', determining its starting "
    "and ending times. The format should be: 'The event happens in <start time> - <end time> "
    "seconds'."
)
TIMELENS_7B_PROMPT = (
    "You are given a video with multiple frames. The numbers before each video frame indicate its "
    "sampling timestamp (in seconds). " + TIMELENS_PROMPT
)
TIMELENS2_PROMPT = (
    'You are given a video.\nTask: temporal retrieval.\nGiven the query: "{query}", return ALL '
    "time spans (in seconds) where the query is relevant.\nOutput format MUST be a JSON array of "
    "[start, end] pairs, e.g. [[0, 3.5], [10, 12]].\n"
)
VIDEO_ORA_PROMPT = (
    'To accurately pinpoint the event "{query}" in the video, determine the precise time period of '
    'the event. Provide the start and end times (in seconds) in the format "start time to end '
    'time" within <answer> </answer> tags. Example: <answer> 12 to 18 </answer>'
)
VIDEO_ORA_ANSWER = "<answer> {start} to {end} </answer>"

_CONTEXT = 262_144  # that of Qwen3-VL and Qwen3.5


def copy_as_published(model, folder):
    """Copy a small model, with a real context and without the inputs that we trained it on."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns(SPEC_FILE))

    config_file = folder / "config.json"
    config = json.loads(config_file.read_text())
    config["text_config"]["max_position_embeddings"] = _CONTEXT
    config_file.write_text(json.dumps(config))
    return folder
