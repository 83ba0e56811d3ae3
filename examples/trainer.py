"""transformers' Trainer with tensor parallelism: a small Llama learns the bytes of Python's help topics.

accelerate launch --config_file launch/accelerate.yaml examples/trainer.py --output_dir run

Options are those of TrainingArguments, and their defaults are in launch/trainer.args.
"""

from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import tpembed
from tpembed.integrations.accelerate import mesh_from_config
from tpembed.integrations.transformers import Trainer  # in place of transformers.Trainer

here = Path(__file__).parent
mesh = mesh_from_config()  # or tpembed.init_mesh(tp=2), under torchrun
parser = transformers.HfArgumentParser(transformers.TrainingArguments)
parser.set_defaults(use_cpu=mesh.device_type == "cpu")
(args,) = parser.parse_args_into_dataclasses(args_filename=here.parent / "launch/trainer.args")

transformers.set_seed(args.seed)
model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(here / "tiny_llama.json"))
model = tpembed.parallelize(model, mesh)

windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, 64, 64)
samples = [{"input_ids": ids, "labels": ids} for ids in windows]
trainer = Trainer(model=model, args=args, train_dataset=samples[32:], eval_dataset=samples[:32])
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.evaluate()
trainer.save_model()
