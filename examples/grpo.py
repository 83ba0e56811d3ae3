"""GRPO with TRL and LoRA, on a tensor-parallel model: it is rewarded for short answers.

torchrun --standalone --nproc-per-node 2 examples/grpo.py [--output_dir run] [--max_steps 100]

Options are those of TRL's GRPOConfig.
"""

import datasets
import peft
import torch
import transformers

import tpembed
from tpembed.integrations.trl import GRPOConfig, GRPOTrainer  # in place of TRL's own

mesh = tpembed.init_mesh()
parser = transformers.HfArgumentParser(GRPOConfig)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
parser.set_defaults(output_dir="grpo-run", max_steps=12, learning_rate=1e-3, logging_steps=3, max_completion_length=24)
parser.set_defaults(use_cpu=mesh.device_type == "cpu", bf16=mesh.device_type == "cuda")
args, options = parser.parse_args_into_dataclasses()


def brevity(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [1 - len(ids) / args.max_completion_length for ids in completion_ids]


questions = [[{"role": "user", "content": f"What is {a} plus {b}?"}] for a in range(20) for b in range(20)]
trainer = GRPOTrainer(
    tpembed.from_pretrained(options.model, mesh, dtype=torch.float32),
    brevity,
    args,
    train_dataset=datasets.Dataset.from_dict({"prompt": questions}),
    peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
