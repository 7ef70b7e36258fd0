"""What the server's options mean for every part."""

from fulmen.engines._hooks import decline_if


def require_whole_context() -> None:
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    decline_if(parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1, "context parallelism")


def is_batch_invariant() -> bool:
    from sglang.srt.runtime_context import get_exec

    return bool(get_exec().deterministic.enable_deterministic_inference)
