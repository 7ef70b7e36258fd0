"""Valid arguments for RMSNorm, RoPE, mHC and the grouped projection."""

from fulmen._bench import operands
from support import BF16, integers, normal, operand


def mhc_inputs(columns=24, scales=3):
    weights = {"fn": normal(columns, 160) / 12, "scale": normal(scales), "base": normal(columns)}
    return {"streams": normal(5, 4, 40, dtype=BF16)} | weights


LAYER_EXAMPLES = {
    "rms_norm": lambda: {
        "x": normal(5, 200, dtype=BF16),
        "weight": normal(200),
        "residual": normal(5, 200, dtype=BF16),
        "quantize": True,
    },
    "rope": lambda: {
        "x": normal(5, 3, 96, dtype=BF16),
        "cos": normal(20, 16),
        "sin": normal(20, 16),
        "positions": integers(-1, 20, 5),
    },
    "mhc_pre": lambda: mhc_inputs() | {"previous_pre": normal(5, 4)},
    "mhc_post": lambda: {
        "streams": normal(5, 4, 40),
        "x": normal(5, 40),
        "post": normal(5, 4),
        "comb": normal(5, 4, 4),
    },
    "mhc_head": lambda: mhc_inputs(4, 1),
    "mhc_collapse": lambda: {"streams": normal(5, 4, 40), "pre": normal(5, 4)},
    "mhc_project": lambda: {"x": normal(5, 90, dtype=BF16), "fn": normal(7, 90)},
    "grouped_linear": lambda: {
        "a": operand(operands.V3_ACTIVATIONS, 5, 4, 128),
        "b": operand(operands.V3_WEIGHTS, 2, 24, 256),
    },
}
