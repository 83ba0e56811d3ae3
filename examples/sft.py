"""Supervised fine-tuning with TRL and LoRA, on a tensor-parallel model: it learns to answer sums in one fixed form.

torchrun --standalone --nproc-per-node 2 examples/sft.py [--output_dir run] [--max_steps 100]

Options are those of TRL's SFTConfig.
"""

import datasets
import peft
import torch
import transformers

import tpembed
from tpembed.integrations.trl import SFTConfig, SFTTrainer  # in place of TRL's own

mesh = tpembed.init_mesh()
parser = transformers.HfArgumentParser(SFTConfig)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
parser.set_defaults(output_dir="sft-run", max_steps=12, learning_rate=1e-3, logging_steps=2)
parser.set_defaults(use_cpu=mesh.device_type == "cpu", bf16=mesh.device_type == "cuda")
args, options = parser.parse_args_into_dataclasses()

sums = [
    {
        "prompt": [{"role": "user", "content": f"What is {a} plus {b}?"}],
        "completion": [{"role": "assistant", "content": f"{a} + {b} = {a + b}"}],
    }
    for a in range(20)
    for b in range(20)
]
trainer = SFTTrainer(
    tpembed.from_pretrained(options.model, mesh, dtype=torch.float32),
    args,
    train_dataset=datasets.Dataset.from_list(sums),
    peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
