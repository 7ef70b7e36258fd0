"""What the backward operations share."""

from fulmen._core.arguments import shape_of
from fulmen._core.dtypes import BF16
from fulmen._core.frameworks import dtype_of, framework_of


def is_deterministic(q: object, asked: bool) -> bool:
    return bool(asked or framework_of("q", q).demands_determinism())


def gradient_field(name: str, given: object, dtype: int, of: object) -> object:
    """The output field of a gradient, which has `dtype` unless it is given in another."""
    return given, dtype if given is None else dtype_of(name, given), shape_of(of)


def indexer_gradient_fields(
    q: object, k: object, weights: object, grad_q: object, grad_k: object, grad_weights: object
) -> tuple[object, object, object]:
    return (
        gradient_field("grad_q", grad_q, BF16, q),
        gradient_field("grad_k", grad_k, BF16, k),
        gradient_field("grad_weights", grad_weights, dtype_of("weights", weights), weights),
    )
