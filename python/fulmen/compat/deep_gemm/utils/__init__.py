"""The helpers that engines take from DeepGEMM's `utils`."""

from fulmen.compat.deep_gemm.utils import layout as layout
from fulmen.compat.deep_gemm.utils.layout import *  # noqa: F403
