"""What DeepGEMM says about the device."""

import torch


def get_num_sms() -> int:
    """The current GPU's multiprocessors, or 1 on a machine without a GPU."""
    if not torch.cuda.is_available():
        return 1
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)
