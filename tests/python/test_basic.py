"""Softmax, sums and matrix products, against PyTorch in float64."""

import pytest
import torch

import fulmen
from fulmen._bench import oracle
from support import BF16, normal, same_bits

# Of a row: fp32's own arithmetic, or else one rounding to the type.
TOLERANCES = {torch.float32: 2e-6, BF16: 2.0**-8, torch.float16: 2.0**-11}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@every_dtype
@pytest.mark.parametrize("log", [False, True])
def test_softmax(portable_backend, dtype, log):
    x = 4 * normal(2, 3, 1001, dtype=dtype)
    lengths = torch.tensor([[1001, 2000, 500], [37, 0, 1001]]).int()
    x[0, 1, ::3] = x[1, 2] = -torch.inf
    past = torch.arange(1001) >= lengths[..., None]
    logs = x.double().masked_fill(past, -torch.inf).log_softmax(dim=2)
    logs[1, 1:] = -torch.inf  # PyTorch gives NaN for a row that is masked throughout
    x[past] = torch.nan
    got = portable_backend(fulmen.softmax, x=x, lengths=lengths, log=log)
    assert got.dtype == dtype
    assert oracle.row_error(got, logs if log else logs.exp()) <= TOLERANCES[dtype]


def test_a_long_softmax_into_float32(portable_backend):
    x = normal(131077, dtype=BF16) + torch.linspace(1000, 1040, 131077).to(BF16)
    got = portable_backend(fulmen.softmax, x=x, out=torch.empty(len(x)))
    assert oracle.row_error(got, x.double().softmax(dim=0)) <= TOLERANCES[torch.float32]


@every_dtype
def test_add_broadcasts_and_is_exact(portable_backend, dtype):
    a, b = normal(3, 1, 131, dtype=dtype), normal(131, 5, dtype=dtype).T
    assert same_bits(portable_backend(fulmen.add, a=a, b=b), (a.double() + b.double()).to(dtype))


@every_dtype
@pytest.mark.parametrize("transposed", [False, True])
def test_matmul(portable_backend, dtype, transposed):
    a, b = normal(37, 203, dtype=dtype), normal(203, 131, dtype=dtype)
    if transposed:
        a, b = b.T, a.T
    got = portable_backend(fulmen.matmul, a=a, b=b)
    assert got.dtype == dtype
    assert oracle.row_error(got, a.double() @ b.double()) <= TOLERANCES[dtype]


def test_an_invariant_product_into_float32(portable_backend):
    a, b = normal(130, 4096, dtype=BF16), normal(4096, 24, dtype=BF16)
    whole, alone = (
        portable_backend(
            fulmen.matmul, a=rows, b=b, batch_invariant=True, out=torch.empty(len(rows), 24)
        )
        for rows in (a, a[77:78])
    )
    assert same_bits(alone, whole[77:78])
    assert oracle.row_error(whole, a.double() @ b.double()) <= 5e-5  # tensor cores truncate


def test_a_product_of_nothing_is_zero(portable_backend):
    got = portable_backend(fulmen.matmul, a=torch.ones(2, 0), b=torch.ones(0, 3))
    assert same_bits(got, torch.zeros(2, 3))
