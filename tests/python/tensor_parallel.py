"""One rank of a tensor-parallel model, which compares it with a patched one."""

import sys

import torch
import transformers

import fulmen
from fulmen._bench import oracle
from patched import batch, operators_run_by

if __name__ == "__main__":
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, patched = (load(sys.argv[1], tp_plan="auto") for _ in range(2))
    fulmen.transformers.patch(patched)
    torch.manual_seed(0)
    tokens = batch(model.device, None)["input_ids"]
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
    print("agrees")
    torch.distributed.destroy_process_group()
