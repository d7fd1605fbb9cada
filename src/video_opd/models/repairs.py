"""Faults about time in the transformers releases that we support."""

import inspect
from typing import Any

_FINER = 1024


def repair(network: Any) -> None:
    """Some releases (5.17 is one) cut Qwen2.5-VL's seconds between frame pairs to a whole number, so
    above 2 fps all frames share one time. Counting in finer units leaves nothing to cut."""
    if network.config.model_type != "qwen2_5_vl":
        return
    whole_prompt, one_video = network.model.get_rope_index, network.model.get_vision_position_ids
    if "int(next(second_per_grid_ts))" not in inspect.getsource(whole_prompt):
        return

    def in_finer_units(*arguments: Any, second_per_grid_ts: Any, **named: Any) -> Any:
        return whole_prompt(*arguments, second_per_grid_ts=(second_per_grid_ts * _FINER).round(), **named)

    def back_in_positions(start: Any, *arguments: Any, **named: Any) -> Any:
        positions = one_video(start, *arguments, **named)
        positions[0] = start + (positions[0] - start) // _FINER
        return positions

    network.model.get_rope_index, network.model.get_vision_position_ids = in_finer_units, back_in_positions
