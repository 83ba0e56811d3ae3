"""Train a LoRA adapter on a tensor-parallel model, and save it in PEFT's format.

torchrun --standalone --nproc-per-node 2 examples/lora.py [--model name_or_folder] [--save adapter]
"""

import argparse
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from byte_model import ByteTokenizer
from text_data import batches, read_tokens
from user_errors import exit_on_bad_input

import tpembed
from tpembed.integrations.peft import get_peft_model

SEQ_LEN, BATCH_SIZE = 64, 4


@exit_on_bad_input()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's help topics)")
    parser.add_argument("--bytes", action="store_true", help="train on bytes, for a model with no tokenizer")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tp", type=int, help="default: all the ranks; any others are data-parallel")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: GPUs if there are any")
    parser.add_argument("--share-gpu", action="store_true", help="let the ranks share one GPU")
    parser.add_argument("--save", type=Path, help="a folder for the adapter")
    args = parser.parse_args()

    mesh = tpembed.init_mesh(args.tp, device_type=args.device, share_gpu=args.share_gpu)
    is_first = dist.get_rank() == 0
    tokenizer: Any = ByteTokenizer() if args.bytes else transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = read_tokens(args.text, tokenizer, SEQ_LEN)
    data = batches(tokens, BATCH_SIZE, SEQ_LEN, torch.Generator().manual_seed(0), mesh)
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)

    model = tpembed.from_pretrained(args.model, mesh, dtype=torch.float32)
    model = get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    model = tpembed.data_parallel(model.train(), mesh)
    optimizer = torch.optim.AdamW(tpembed.param_groups(model), lr=2e-3)
    if is_first:
        print(tpembed.summary(model))

    for step in range(1, args.steps + 1):
        ids = next(data)
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        tpembed.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if is_first:
            print(f"step {step:3}  loss {loss.item():.4f}", flush=True)
    if args.save:
        # Every rank calls it, since data parallelism shards the adapter too.
        model.save_pretrained(args.save, is_main_process=is_first)


if __name__ == "__main__":
    main()
