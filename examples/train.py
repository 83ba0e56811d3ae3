"""Fine-tune a Llama-family model on a text file, tensor-parallel.

torchrun --standalone --nproc-per-node 2 examples/train.py [--text book.txt] [--save run --resume]
"""

import argparse
import math
import os
import resource
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from byte_model import ByteTokenizer, new_byte_model
from text_data import batches, read_tokens
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from train_options import parse_arguments
from user_errors import exit_on_bad_input

import tpembed


def load_model(args: argparse.Namespace, mesh: DeviceMesh) -> Any:
    if args.config is None:
        return tpembed.from_pretrained(args.model, mesh, dtype=torch.float32)
    return tpembed.parallelize(new_byte_model(args.config), mesh)


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def peak_memory_gib(device_type: str) -> float:
    if device_type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def resume(args: argparse.Namespace, model: Any, optimizer: Optimizer, data_order: torch.Generator) -> int:
    """Load the run's latest checkpoint, if there is one, and return the number of steps that are done."""
    latest = args.save and tpembed.checkpoint.latest(args.save)
    if not latest:
        return 0
    if not args.resume:
        raise FileExistsError(f"{latest} exists; pass --resume to continue that run, or choose another --save")
    extra = tpembed.checkpoint.load(latest, model, optimizer)
    data_order.set_state(extra["data_order"])
    say(f"resumed from {latest}")
    return extra["step"]


def train(
    model: Any, optimizer: Optimizer, data: Iterator[torch.Tensor], done: int, steps: int, mesh: DeviceMesh
) -> Iterator[int]:
    """Yields the number of each step once it is taken."""
    report_every = math.ceil(steps / 10)
    replicas = tpembed.data_rank(mesh)[1]
    losses, since = [], time.perf_counter()
    model.train()
    for step in range(done + 1, steps + 1):
        ids = next(data)
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        tpembed.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if step in (done + 1, steps) or step % report_every == 0:
            total = torch.stack(losses).mean()
            dist.all_reduce(total)
            mean = total.item() / dist.get_world_size()
            speed = len(losses) * ids.numel() * replicas / (time.perf_counter() - since)
            memory = peak_memory_gib(mesh.device_type)
            say(f"step {step:4}/{steps}  loss {mean:.4f}  {speed:8,.0f} tokens/s  peak memory {memory:.2f} GiB")
            losses, since = [], time.perf_counter()
        yield step


def check_replicated_weights(model: torch.nn.Module, mesh: DeviceMesh) -> None:
    """TP peers each update their own copy of a weight that is not sharded."""
    replicated = tpembed.param_groups(model)[0]["params"]
    ours = torch.cat([(p.to_local() if isinstance(p, DTensor) else p).detach().flatten() for p in replicated])
    copies = [torch.empty_like(ours) for _ in range(mesh["tp"].size())]
    dist.all_gather(copies, ours, group=mesh.get_group("tp"))
    if not all(torch.equal(copy.view(torch.int32), ours.view(torch.int32)) for copy in copies):
        sys.exit("error: replicated weights differ between TP ranks")
    say(f"{len(replicated)} replicated weights are bit-equal on all {len(copies)} TP ranks")


@exit_on_bad_input()
def main() -> None:
    args = parse_arguments(__doc__)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(args.seed)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    tp = args.tp or (2 if ranks % (2 * args.dp_shard) == 0 else 1)
    mesh = tpembed.init_mesh(tp, dp_shard=args.dp_shard, device_type=args.device, share_gpu=args.share_gpu)
    tokenizer: Any = ByteTokenizer() if args.config else transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = read_tokens(args.text, tokenizer, args.seq_len)
    model: Any = load_model(args, mesh)
    # Now, so that a bad path does not cost the training.
    for folder in filter(None, [args.save, args.export]):
        folder.mkdir(parents=True, exist_ok=True)
    on_gpus = mesh.device_type == "cuda"
    dtype = args.dtype or ("bfloat16" if on_gpus else "float32")
    model = tpembed.data_parallel(model, mesh, param_dtype=torch.bfloat16 if dtype == "bfloat16" else None)

    size = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    say(f"{args.config or args.model}: {size:.1f}M parameters, {len(tokens):,} tokens of text")
    say(f"dp={ranks // tp} x tp={tp} on {mesh.device_type}, float32 weights, {dtype} compute")
    data_order = torch.Generator().manual_seed(args.seed)
    data = batches(tokens, args.batch_size or (8 if on_gpus else 2), args.seq_len, data_order, mesh)
    lr = args.lr if args.lr is not None else (1e-3 if args.config else 1e-4)
    optimizer = torch.optim.AdamW(tpembed.param_groups(model), lr=lr, fused=True)
    done, steps = resume(args, model, optimizer, data_order), args.steps or (200 if on_gpus else 30)
    for step in train(model, optimizer, data, done, steps, mesh):
        if args.save and (step == steps or step % (args.save_every or steps) == 0):
            extra = {"step": step, "data_order": data_order.get_state()}
            tpembed.checkpoint.save(
                args.save, model, optimizer, extra=extra, step=step, keep=args.keep, background=True
            )
    if args.save:
        tpembed.checkpoint.wait()
        say(f"saved {tpembed.checkpoint.latest(args.save)}")
    if args.export:
        tpembed.checkpoint.export_hf(args.export, model, tokenizer=None if args.config else tokenizer)
        say(f"exported to {args.export}")
    if tp > 1:
        check_replicated_weights(model, mesh)

    prompt = torch.tensor([tokenizer.encode(args.prompt)], device=mesh.device_type)
    sample = model.eval().generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=48, do_sample=False, pad_token_id=0
    )
    say(f"sample: {tokenizer.decode(sample[0].tolist())}")


if __name__ == "__main__":
    main()
