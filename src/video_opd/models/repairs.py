"""Faults about time in the transformers releases that we support."""

import inspect
from typing import Any

_FINER = 1024


def repair(network: Any) -> None:
    """Some releases (5.17 is one) cut Qwen2.5-VL's seconds between frame pairs to a whole number, so
    above 2 fps all frames share one time. Counting in finer units leaves nothing to cut."""
    if network.config.model_type != "qwen2_5_vl":
        return
    stock, settings = network.model.get_rope_index, vars(network.model.config.vision_config)
    if "int(next(second_per_grid_ts))" not in inspect.getsource(stock):
        return

    def get_rope_index(*arguments: Any, second_per_grid_ts: Any, **named: Any) -> Any:
        rate = settings["tokens_per_second"]
        settings["tokens_per_second"] = rate / _FINER
        try:
            return stock(*arguments, second_per_grid_ts=(second_per_grid_ts * _FINER).round(), **named)
        finally:
            settings["tokens_per_second"] = rate

    network.model.get_rope_index = get_rope_index
