"""The command line of train.py."""

import argparse
from pathlib import Path


def parse_arguments(description: str) -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text} is not positive")
        return int(text)

    parser = argparse.ArgumentParser(description=description)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    source.add_argument("--config", type=Path, help="a config.json: train a new model on bytes, with no download")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own help topics)")
    parser.add_argument("--tp", type=positive, help="tensor-parallel ranks (default: 2 if the ranks are even, else 1)")
    parser.add_argument("--dp-shard", type=positive, default=1, help="data-parallel ranks that shard the weights")
    parser.add_argument("--steps", type=positive, help="default: 200 on GPUs, 30 on CPUs")
    parser.add_argument("--batch-size", type=positive, help="sequences a replica (default: 8 on GPUs, 2 on CPUs)")
    parser.add_argument("--seq-len", type=positive, default=128, help="tokens a sequence (default: 128)")
    parser.add_argument("--lr", type=float, help="default: 1e-4, or 1e-3 with --config")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: GPUs if there are any")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="of compute (default: bfloat16 on GPUs)")
    parser.add_argument("--share-gpu", action="store_true", help="let several ranks use one GPU, as a test")
    parser.add_argument("--prompt", default='The "for" statement', help="how the closing sample starts")
    parser.add_argument("--seed", type=int, default=0)
    saving = parser.add_argument_group("checkpoints")
    saving.add_argument("--save", type=Path, metavar="RUN", help="a folder for the run's checkpoints")
    saving.add_argument("--save-every", type=positive, metavar="N", help="steps (default: only the last is saved)")
    saving.add_argument("--keep", type=positive, default=2, metavar="N", help="checkpoints to keep (default: 2)")
    saving.add_argument("--resume", action="store_true", help="continue RUN, with its --lr, if it has a checkpoint")
    saving.add_argument("--export", type=Path, metavar="FOLDER", help="write the trained model for transformers")
    args = parser.parse_args()
    if args.save is None and (args.resume or args.save_every):
        parser.error("--resume and --save-every need --save, to name the run folder")
    if args.export and not args.resume and (args.export / "config.json").exists():
        parser.error(f"{args.export} already holds a model; choose another folder for --export")
    if args.seq_len < 2:
        parser.error("--seq-len must be at least 2, for one token to predict")
    if not args.prompt:
        parser.error("--prompt must not be empty")
    return args
