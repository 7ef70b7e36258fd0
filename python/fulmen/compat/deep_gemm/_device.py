"""DeepGEMM's settings for the device."""

import torch

import fulmen
from fulmen._core.arguments import integer
from fulmen.compat._checks import renaming

_settings = {"pdl": False}


def _all_sms() -> int | None:
    if not torch.cuda.is_available():
        return None
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def get_num_sms() -> int:
    """How many of the current GPU's SMs are within `fulmen.get_max_sms`; 1 with neither."""
    return min(filter(None, (_all_sms(), fulmen.get_max_sms())), default=1)


def set_num_sms(new_num_sms: int) -> None:
    """`fulmen.set_max_sms`, for all of Fulmen's calls. 0, or all of the SMs, lifts the limit."""
    count = integer("new_num_sms", new_num_sms, 0)
    with renaming(count="new_num_sms"):
        fulmen.set_max_sms(None if count in (0, _all_sms() or 1) else count)


def get_pdl() -> bool:
    return _settings["pdl"]


def set_pdl(new_enable_pdl: bool) -> None:
    """Only `get_pdl` reads this: each kernel decides on programmatic dependent launch itself."""
    _settings["pdl"] = bool(new_enable_pdl)
