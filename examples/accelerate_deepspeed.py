"""Accelerate's DeepSpeed plugin with tensor parallelism: a small Llama learns the bytes of Python's help topics.

accelerate launch --config_file launch/accelerate_deepspeed.yaml examples/accelerate_deepspeed.py --tp 2
"""

import argparse
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import accelerate
import torch
import transformers

import tpembed
from tpembed.integrations.deepspeed import prepare  # in place of accelerator.prepare

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--tp", type=int, default=2, help="ranks that share each layer; the rest are replicas")
parser.add_argument("--steps", type=int, default=20, help="it stops after one pass over the text at the latest")
parser.add_argument("--share-gpu", action="store_true", help="let several ranks use one GPU")
options = parser.parse_args()

mesh = tpembed.init_mesh(options.tp, share_gpu=options.share_gpu)
if mesh.device_type == "cpu":
    accelerate.PartialState(cpu=True)  # or Accelerate takes each rank for a job of its own
accelerator = accelerate.Accelerator()  # the launcher's config sets up the plugin
accelerate.utils.set_seed(0)
config = transformers.AutoConfig.from_pretrained(Path(__file__).with_name("tiny_llama.json"))
model = tpembed.parallelize(transformers.AutoModelForCausalLM.from_config(config), mesh)

windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, 64, 64)
loader = torch.utils.data.DataLoader(list(windows), batch_size=4, shuffle=True)  # type: ignore[arg-type, var-annotated]
optimizer = torch.optim.AdamW(tpembed.param_groups(model), lr=3e-3)
engine, optimizer, loader = prepare(accelerator, model, optimizer, loader, mesh=mesh)

for ids in islice(loader, options.steps * accelerator.gradient_accumulation_steps):
    with accelerator.accumulate(engine):
        loss = engine(input_ids=ids, labels=ids).loss
        accelerator.backward(loss)  # the plugin also clips and steps here
    if accelerator.sync_gradients:
        accelerator.print(f"step {engine.global_steps}  loss {accelerator.reduce(loss.detach(), 'mean'):.4f}")
accelerator.end_training()
