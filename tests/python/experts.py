"""Comparing an FP8 mixture-of-experts layer with an oracle that rounds as it does.

A last bit of the first product can change how a whole block of hidden values is rounded, which
moves a row by up to 3%. So an oracle checks each of our steps and then goes on from our values.
"""

import torch

import fulmen
from fulmen._bench import moe_oracle, oracle
from fulmen._bench.operands import decode
from support import GEMM_TOLERANCE, on

# Each expert's product and then the sum are rounded to bf16, each by 1.7e-3 of an average row.
ROW_TOLERANCE = 5e-3
# Rounding to e4m3 moves a row by 2.7% on average.
E4M3_NOISE = 4e-2


def first_steps(x, ids, gate_up, limit=None):
    """Our first products [T, k, 2 I] and FP8 hidden values [T, k, I], on the CPU."""
    tokens, rows, ends, _ = fulmen.moe_permute(x, ids, gate_up.shape[0], quantize=True)
    products = fulmen.gemm(tokens, gate_up, group_ends=ends)
    hidden = fulmen.swiglu(products, group_ends=ends, limit=limit, quantize=True)
    products, hidden, rows = on("cpu", (products, hidden, rows))
    return products[rows], decode(hidden)[rows]


def checked_products(ours, exact):
    error = oracle.row_error(ours, exact)
    assert error <= GEMM_TOLERANCE, f"the first product is off by {error:.2e}"
    return ours.to(exact.dtype)


def checked_rounding(ours, exact):
    """Each of ours is the nearest e4m3 value, or the other one where fp32's error breaks a tie."""
    excess = (ours - exact).abs() - (moe_oracle.through_fp8(exact) - exact).abs()
    error = float((excess / exact.abs().clamp(min=1e-3)).max()) if excess.numel() else 0.0
    assert error <= 1e-3, f"a hidden value's rounding is off by {error:.2e}"
    return ours.to(exact.dtype)


def check_rows(got, expected, tolerance=ROW_TOLERANCE):
    """The layer may sum in another order than its steps, so a rare row may be rounded otherwise."""
    errors = torch.tensor([oracle.row_error(*rows) for rows in zip(got, expected, strict=True)])
    off = errors[errors > tolerance]
    message = f"{len(off)} of {len(got)} rows are off, by up to {max(errors, default=0):.2e}"
    assert len(off) <= (len(got) + 30) // 32, message
    assert (off <= E4M3_NOISE).all(), message
