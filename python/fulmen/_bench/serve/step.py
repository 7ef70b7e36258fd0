"""A layer's whole decode step: the indexer, its top-k, and attention to what that selects."""

from dataclasses import dataclass
from functools import partial

import fulmen
from fulmen._bench import attention
from fulmen._bench.indexer import Inputs
from fulmen._bench.serve import batches, peers, sparse
from fulmen._bench.serve.indexer import IndexerDecode
from fulmen._bench.workload import Call, Rival, Source, Workload

# One key that is swapped at the edge of a list of 512 moves the output by some 6%.
PEER_TOLERANCE = 0.5


@dataclass(frozen=True)
class Step:
    indexer: IndexerDecode
    heads: int

    def __str__(self) -> str:
        return f"{self.indexer}; then {sparse.format_for(self.indexer.topk)} H={self.heads}"

    def prepare(self, source: Source, backend: str) -> Workload:
        index, selection = self.indexer.with_inputs(source, backend)
        topk, format = self.indexer.topk, sparse.format_for(self.indexer.topk)
        ratio = 4 if format == "v4" else 1
        tokens = [length * ratio for length in self.indexer.lengths]
        seen = batches.query_lengths(source, tokens, self.indexer.next_n)
        index["lengths"].copy_(seen // ratio)
        lists, window_table = sparse.decode_inputs(
            source, self.heads, format, len(index["cache"]), tokens, seen
        )
        lists |= {"indices": selection.run(), "lengths": index["lengths"].clamp(max=topk)}

        step: Inputs = {name: lists[name] for name in ("q", "kv", "scale")}
        step |= {f"index_{name}": index[name] for name in ("q", "weights", "cache")}
        step |= {"block_table": index["block_table"], "topk": topk, "ratio": ratio}
        if format == "v4":
            step |= {"window_kv": lists["extra_kv"], "window_block_table": window_table}
            step |= {"window": sparse.WINDOW, "sink": lists["sink"]}

        def three_peers() -> Call:
            return peers.sparse_decode(lists, peers.indexer_decode(index, topk), len(tokens))

        name = "DeepGEMM + SGLang top-k + FlashMLA"
        rival = Rival(name, three_peers, batches.attention_difference, PEER_TOLERANCE)
        return Workload(
            run=partial(fulmen.sparse_step, **step, positions=seen - 1, backend=backend),
            error=partial(attention.attention_error, lists),
            tolerance=attention.TOLERANCE,
            moved_bytes=selection.moved_bytes
            + attention.query_bytes(lists["q"])
            + int(lists["lengths"][:: self.indexer.next_n].sum()) * lists["kv"].shape[-1],
            rival=rival if selection.rival else None,
        )
