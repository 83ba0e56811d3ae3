"""Fine-tune a Llama-family model on a text file, tensor-parallel.

torchrun --standalone --nproc-per-node 2 examples/train.py [--text book.txt]
"""

import argparse
import json
import math
import os
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import tpembed


def parse_arguments() -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text} is not positive")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__)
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
    args = parser.parse_args()
    if args.seq_len < 2:
        parser.error("--seq-len must be at least 2, for one token to predict")
    if not args.prompt:
        parser.error("--prompt must not be empty")
    return args


class ByteTokenizer:
    def encode(self, text: str, verbose: bool = False) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")


def read_tokens(path: Path | None, tokenizer: Any, seq_len: int) -> torch.Tensor:
    try:
        text = "\n\n".join(topics.values()) if path is None else path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    if not text.strip():
        raise ValueError(f"{path} is empty")
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(tokens) < seq_len:
        raise ValueError(f"{path or 'the text'} is too short: {len(tokens)} tokens, and --seq-len is {seq_len}")
    return tokens


def load_model(args: argparse.Namespace) -> Any:
    if args.config is None:
        return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    try:
        config = transformers.AutoConfig.for_model(**json.loads(args.config.read_text(encoding="utf-8-sig")))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{args.config} is not a model's config.json: {error}") from error
    if config.vocab_size < 256:
        raise ValueError(f"training on bytes needs a vocab_size of at least 256, not {config.vocab_size}")
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def batches(tokens: torch.Tensor, size: int, seq_len: int, seed: int, mesh: DeviceMesh) -> Iterator[torch.Tensor]:
    """Random windows of the text: the same for TP peers, and different for each replica."""
    replica, replicas = tpembed.data_rank(mesh)
    generator = torch.Generator().manual_seed(seed)
    windows = tokens.unfold(0, seq_len, 1)
    while True:
        starts = torch.randint(len(windows), (replicas, size), generator=generator)
        yield windows[starts[replica]].to(mesh.device_type)


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def peak_memory_gib(device_type: str) -> float:
    if device_type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def train(model: Any, data: Iterator[torch.Tensor], steps: int, lr: float, mesh: DeviceMesh) -> None:
    optimizer = torch.optim.AdamW(tpembed.param_groups(model), lr=lr, fused=True)
    report_every = math.ceil(steps / 10)
    replicas = tpembed.data_rank(mesh)[1]
    losses, since = [], time.perf_counter()
    model.train()
    for step in range(1, steps + 1):
        ids = next(data)
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        tpembed.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if step in (1, steps) or step % report_every == 0:
            total = torch.stack(losses).mean()
            dist.all_reduce(total)
            mean = total.item() / dist.get_world_size()
            speed = len(losses) * ids.numel() * replicas / (time.perf_counter() - since)
            memory = peak_memory_gib(mesh.device_type)
            say(f"step {step:4}/{steps}  loss {mean:.4f}  {speed:8,.0f} tokens/s  peak memory {memory:.2f} GiB")
            losses, since = [], time.perf_counter()


def check_replicated_weights(model: torch.nn.Module, mesh: DeviceMesh) -> None:
    """TP peers each update their own copy of a weight that is not sharded."""
    replicated = tpembed.param_groups(model)[0]["params"]
    ours = torch.cat([(p.to_local() if isinstance(p, DTensor) else p).detach().flatten() for p in replicated])
    copies = [torch.empty_like(ours) for _ in range(mesh["tp"].size())]
    dist.all_gather(copies, ours, group=mesh.get_group("tp"))
    if not all(torch.equal(copy.view(torch.int32), ours.view(torch.int32)) for copy in copies):
        sys.exit("error: replicated weights differ between TP ranks")
    say(f"{len(replicated)} replicated weights are bit-equal on all {len(copies)} TP ranks")


def main() -> None:
    args = parse_arguments()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(args.seed)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    tp = args.tp or (2 if ranks % (2 * args.dp_shard) == 0 else 1)
    try:
        mesh = tpembed.init_mesh(tp, dp_shard=args.dp_shard, device_type=args.device, share_gpu=args.share_gpu)
        tokenizer = ByteTokenizer() if args.config else transformers.AutoTokenizer.from_pretrained(args.model)
        tokens = read_tokens(args.text, tokenizer, args.seq_len)
        model = tpembed.parallelize(load_model(args), mesh)
    except (OSError, ValueError, NotImplementedError) as error:
        sys.exit(f"error: {error}".replace("share_gpu=True", "--share-gpu").replace("device_type=", "--device "))
    on_gpus = mesh.device_type == "cuda"
    dtype = args.dtype or ("bfloat16" if on_gpus else "float32")
    model = tpembed.data_parallel(model, mesh, param_dtype=torch.bfloat16 if dtype == "bfloat16" else None)

    size = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    say(f"{args.config or args.model}: {size:.1f}M parameters, {len(tokens):,} tokens of text")
    say(f"dp={ranks // tp} x tp={tp} on {mesh.device_type}, float32 weights, {dtype} compute")
    data = batches(tokens, args.batch_size or (8 if on_gpus else 2), args.seq_len, args.seed, mesh)
    lr = args.lr if args.lr is not None else (1e-3 if args.config else 1e-4)
    train(model, data, args.steps or (200 if on_gpus else 30), lr, mesh)
    if tp > 1:
        check_replicated_weights(model, mesh)

    prompt = torch.tensor([tokenizer.encode(args.prompt)], device=mesh.device_type)
    sample = model.eval().generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=48, do_sample=False, pad_token_id=0
    )
    say(f"sample: {tokenizer.decode(sample[0].tolist())}")


if __name__ == "__main__":
    main()
