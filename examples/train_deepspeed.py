"""Train a Llama-family model with tensor parallelism inside each replica, and DeepSpeed's ZeRO across them.

torchrun --standalone --nproc-per-node 4 examples/train_deepspeed.py --tp 2 [--config examples/tiny_llama.json]
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from text_data import ByteTokenizer, batches, read_tokens

import tpembed
from tpembed.integrations.deepspeed import initialize

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a folder, or a name on the hub")
parser.add_argument("--config", help="a model's config.json: train a new model on bytes, with no download")
parser.add_argument("--deepspeed", default=Path(__file__).parent.parent / "launch/deepspeed_zero2.json")
parser.add_argument("--tp", type=int, default=2, help="ranks that share each layer; the rest are replicas")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", type=Path, help="a folder to resume from, and for the checkpoint and the model")
parser.add_argument("--share-gpu", action="store_true", help="let several ranks use one GPU")
args = parser.parse_args()

torch.manual_seed(0)
mesh = tpembed.init_mesh(args.tp, share_gpu=args.share_gpu)
tokenizer: Any = ByteTokenizer() if args.config else transformers.AutoTokenizer.from_pretrained(args.model)
if args.config:
    config = transformers.AutoConfig.from_pretrained(args.config)
    model = tpembed.parallelize(transformers.AutoModelForCausalLM.from_config(config), mesh)
else:
    model = tpembed.from_pretrained(args.model, mesh, dtype=torch.float32)
engine, optimizer, _, _ = initialize(model=model.train(), mesh=mesh, config=args.deepspeed)

data_order = torch.Generator().manual_seed(0)
if args.output and (latest := tpembed.checkpoint.latest(args.output / "checkpoints")):
    data_order.set_state(tpembed.checkpoint.load(latest, engine, optimizer))
data = batches(read_tokens(None, tokenizer, 64), engine.train_micro_batch_size_per_gpu(), 64, data_order, mesh)

while engine.global_steps < args.steps:
    ids = next(data)
    loss = engine(input_ids=ids, labels=ids, use_cache=False).loss
    engine.backward(loss)
    engine.step()
    if engine.was_step_applied() and engine.global_rank == 0:
        print(f"step {engine.global_steps}  loss {loss.item():.4f}  gradient norm {engine.get_global_grad_norm():.3f}")

if args.output:
    run = args.output / "checkpoints"
    tpembed.checkpoint.save(run, engine, optimizer, extra=data_order.get_state(), step=engine.global_steps)
    tpembed.checkpoint.export_hf(args.output / "model", engine)
