"""The element types that the library takes, by their number in the C ABI."""

from fulmen._native import DTYPES

F32 = DTYPES["f32"]
BF16 = DTYPES["bf16"]
F16 = DTYPES["f16"]
E4M3 = DTYPES["e4m3"]
I32 = DTYPES["i32"]
U8 = DTYPES["u8"]

# NumPy (with ml_dtypes) and PyTorch spell them alike.
NAMES = {
    F32: "float32",
    BF16: "bfloat16",
    F16: "float16",
    E4M3: "float8_e4m3fn",
    I32: "int32",
    U8: "uint8",
}


def unsupported(name: str, dtype: object) -> TypeError:
    return TypeError(f"{name}: got dtype {dtype}, but Fulmen has only {', '.join(NAMES.values())}")
