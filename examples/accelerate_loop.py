"""An Accelerate training loop with tensor parallelism: a small Llama learns the bytes of Python's help topics.

accelerate launch --config_file launch/accelerate.yaml examples/accelerate_loop.py --save run
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from accelerate.utils import set_seed

import tpembed
from tpembed.integrations.accelerate import Accelerator  # in place of accelerate.Accelerator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20, help="it stops after one pass over the text at the latest")
parser.add_argument("--save", help="a folder for the state at the end")
options = parser.parse_args()

accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0)
config = transformers.AutoConfig.from_pretrained(Path(__file__).with_name("tiny_llama.json"))
model = transformers.AutoModelForCausalLM.from_config(config)
model = tpembed.parallelize(model, accelerator.mesh)  # the other new line

windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, 64, 64)
loader = torch.utils.data.DataLoader(list(windows), batch_size=4, shuffle=True)  # type: ignore[arg-type, var-annotated]
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
accelerator.print(accelerator.mesh)

step = 0
for ids in loader:
    with accelerator.accumulate(model):
        loss = model(input_ids=ids, labels=ids).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            step += 1
            accelerator.print(f"step {step}  loss {accelerator.reduce(loss.detach(), 'mean'):.4f}")
        optimizer.step()
        optimizer.zero_grad()
    if step == options.steps:
        break

if options.save:
    accelerator.save_state(options.save)
accelerator.end_training()
