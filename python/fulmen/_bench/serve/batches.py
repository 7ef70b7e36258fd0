"""Sequences of unequal lengths in shuffled pages, and comparing two results for them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import fulmen
from fulmen._bench import oracle
from fulmen._bench.paged_indexer import PAGE_SIZE
from fulmen._bench.workload import Source, chunks, sample

# Scores differ in their last bits, which swaps a few keys at a list's edge.
SELECTION_TOLERANCE = 0.02
# Each query's own term in its scores, at which neighbours share some 80% of their lists.
OWN_TERM = 0.18


def span(lengths: Sequence[int]) -> str:
    return f"{min(lengths)}..{max(lengths)}" if len(set(lengths)) > 1 else f"{lengths[0]}"


def describe(lengths: Sequence[int], next_n: int) -> str:
    return f"B={len(lengths)} next_n={next_n} S={span(lengths)}"


def integers(source: Source, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=source.device)


def count_up(source: Source, count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=source.device)


def block_table(source: Source, lengths: Sequence[int], context: int) -> tuple[Tensor, int]:
    """A table for sequences of up to `context` keys, and how many pages it names."""
    counts = [math.ceil(length / PAGE_SIZE) for length in lengths]
    used = count_up(source, math.ceil(context / PAGE_SIZE)) < integers(source, counts)[:, None]
    table = torch.zeros_like(used, dtype=torch.int32)
    table[used] = source.distinct(1, sum(counts), sum(counts))[0]
    return table, sum(counts)


def query_lengths(source: Source, lengths: Sequence[int], next_n: int) -> Tensor:
    """What each of the sequences' last `next_n` tokens sees."""
    return (integers(source, lengths)[:, None] - count_up(source, next_n).flip(0)).flatten()


def to_slots(table: Tensor, positions: Tensor) -> Tensor:
    """Of [T, n] positions, with T / B consecutive rows for each sequence. -1 stays."""
    pages = table.gather(1, positions.clamp(min=0).long().view(len(table), -1) // PAGE_SIZE)
    slots = pages.view_as(positions) * PAGE_SIZE + positions % PAGE_SIZE
    return slots.masked_fill(positions < 0, -1)


def best_keys(source: Source, seen: Tensor, listed: int, shared: bool) -> Tensor:
    """Each query's best keys among the first `seen`, ascending."""
    keys = int(seen.max())
    common = source.normal(keys) * shared

    def select(ends: Tensor) -> Tensor:
        scores = source.normal(len(ends), keys).mul_(OWN_TERM).add_(common)
        best: Tensor = fulmen.topk(scores, listed, ends=ends, sorted=False, return_values=False)
        return best

    return torch.cat([select(seen[rows]) for rows in chunks(len(seen), keys)])


def selection_difference(ours: Tensor, theirs: Tensor) -> float:
    """The largest share of a row's choices that only one made. The order does not count."""
    shares = []
    for a, b in zip(sample(ours).tolist(), sample(theirs).tolist(), strict=True):
        chosen = set(a) - {-1}, set(b) - {-1}
        shares.append(len(chosen[0] ^ chosen[1]) / max(sum(map(len, chosen)), 1))
    return max(shares)


def attention_difference(ours: tuple[Tensor, ...], theirs: Tensor) -> float:
    """Theirs may have more heads."""
    return oracle.row_error(sample(theirs)[:, : ours[0].shape[1]], sample(ours[0]))
