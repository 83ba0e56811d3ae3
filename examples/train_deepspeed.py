"""Train a Llama-family model with tensor parallelism inside each replica, and DeepSpeed's ZeRO across them.

torchrun --standalone --nproc-per-node 4 examples/train_deepspeed.py --tp 2 [--config examples/tiny_llama.json]
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from byte_model import ByteTokenizer, new_byte_model
from text_data import batches, read_tokens
from user_errors import exit_on_bad_input

import tpembed
from tpembed.integrations.deepspeed import initialize

SEQ_LEN = 64


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    source.add_argument("--config", type=Path, help="a config.json: train a new model on bytes, with no download")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's help topics)")
    parser.add_argument("--deepspeed", default=Path(__file__).parent.parent / "launch/deepspeed_zero2.json")
    parser.add_argument("--tp", type=int, default=2, help="ranks that share each layer; the rest are replicas")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", type=Path, help="a folder to resume from, and for the checkpoint and the model")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: GPUs if there are any")
    parser.add_argument("--share-gpu", action="store_true", help="let several ranks use one GPU")
    return parser.parse_args()


@exit_on_bad_input()
def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    mesh = tpembed.init_mesh(args.tp, device_type=args.device, share_gpu=args.share_gpu)
    tokenizer: Any = ByteTokenizer() if args.config else transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = read_tokens(args.text, tokenizer, SEQ_LEN)
    if args.config:
        model = tpembed.parallelize(new_byte_model(args.config), mesh)
    else:
        model = tpembed.from_pretrained(args.model, mesh, dtype=torch.float32)
    engine, optimizer, _, _ = initialize(model=model.train(), mesh=mesh, config=args.deepspeed)

    data_order = torch.Generator().manual_seed(0)
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)
        if latest := tpembed.checkpoint.latest(args.output / "checkpoints"):
            data_order.set_state(tpembed.checkpoint.load(latest, engine, optimizer))
    data = batches(tokens, engine.train_micro_batch_size_per_gpu(), SEQ_LEN, data_order, mesh)

    while engine.global_steps < args.steps:
        ids = next(data)
        loss = engine(input_ids=ids, labels=ids, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        if engine.was_step_applied() and engine.global_rank == 0:
            norm = engine.get_global_grad_norm()
            print(f"step {engine.global_steps}  loss {loss.item():.4f}  gradient norm {norm:.3f}")

    if args.output:
        run = args.output / "checkpoints"
        tpembed.checkpoint.save(run, engine, optimizer, extra=data_order.get_state(), step=engine.global_steps)
        tpembed.checkpoint.export_hf(args.output / "model", engine)


if __name__ == "__main__":
    main()
