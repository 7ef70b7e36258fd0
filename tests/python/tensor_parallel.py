"""Two ranks of tensor- and expert-parallel models, each compared with itself on Fulmen."""

import os
import sys

import torch
import torch._dynamo  # DTensor would import it in each rank
from transformers import DeepseekV32ForCausalLM
from transformers.distributed import DistributedConfig

import fulmen.transformers
from fulmen._bench import oracle
from patched import TOPK, batch, operators_run_by

RANKS = 2


def compare_experts(folder, tokens):
    """Under both of transformers' ways to spread them, against all on one rank."""

    def logits(implementation, **options):
        model = DeepseekV32ForCausalLM.from_pretrained(
            folder, experts_implementation=implementation, **options
        )
        with torch.no_grad():
            return model(tokens).logits

    expected = logits("eager")
    for way in ("all_reduce", "all_to_all"):
        spread = DistributedConfig(tp_size=RANKS, ep_size=RANKS, ep_implementation=way)
        assert oracle.row_error(logits("fulmen", distributed_config=spread), expected) <= 5e-2


def compare(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", world_size=RANKS, rank=rank
    )
    model, patched = (
        DeepseekV32ForCausalLM.from_pretrained(folder, tp_plan="auto") for _ in range(2)
    )
    fulmen.transformers.patch(patched)
    torch.manual_seed(0)
    tokens = batch(model.device, None)["input_ids"][:, : 3 * TOPK].contiguous()
    with torch.no_grad():
        assert oracle.row_error(patched(tokens).logits, model(tokens).logits) <= 1e-4
        assert "sparse_attention" in operators_run_by(lambda: patched(tokens))
    gradients = [
        torch.autograd.grad(
            x(tokens, labels=tokens).loss, x.model.layers[0].self_attn.kv_a_proj_with_mqa.weight
        )[0]
        for x in (patched, model)
    ]
    assert oracle.row_error(*gradients) <= 1e-3
    compare_experts(f"{folder}/experts", tokens % 200)
    print("agrees")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    # Forked, since the imports take longer than all the rest.
    torch.multiprocessing.start_processes(compare, (sys.argv[1],), RANKS, start_method="fork")
