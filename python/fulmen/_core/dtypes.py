"""The element types that the library takes, by their number in the C ABI."""

from fulmen._native import DTYPES

F32 = DTYPES["f32"]
BF16 = DTYPES["bf16"]
F16 = DTYPES["f16"]
E4M3 = DTYPES["e4m3"]
I32 = DTYPES["i32"]
U8 = DTYPES["u8"]
E5M2 = DTYPES["e5m2"]
E4M3_FNUZ = DTYPES["e4m3fnuz"]
E5M2_FNUZ = DTYPES["e5m2fnuz"]
I8 = DTYPES["i8"]
I64 = DTYPES["i64"]

# NumPy (with ml_dtypes) and PyTorch spell them alike.
NAMES = {
    F32: "float32",
    BF16: "bfloat16",
    F16: "float16",
    E4M3: "float8_e4m3fn",
    I32: "int32",
    U8: "uint8",
    E5M2: "float8_e5m2",
    E4M3_FNUZ: "float8_e4m3fnuz",
    E5M2_FNUZ: "float8_e5m2fnuz",
    I8: "int8",
    I64: "int64",
}
# These count as bytes. Only PyTorch has the second: ml_dtypes gives each FP4 element a whole byte.
UE8M0_NAME = "float8_e8m0fnu"
FP4_PAIR_NAME = "float4_e2m1fn_x2"


def unsupported(name: str, dtype: object) -> TypeError:
    names = ", ".join([*NAMES.values(), UE8M0_NAME, FP4_PAIR_NAME])
    return TypeError(f"{name}: got dtype {dtype}, but Fulmen has only {names}")
