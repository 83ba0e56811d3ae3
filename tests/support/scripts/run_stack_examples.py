"""Runs the Trainer and Accelerate examples in the ranks of one launch, since starting them takes most of the time."""

import runpy
import sys

import tpembed

assert not {"accelerate", "transformers"} & set(sys.modules), "importing tpembed imported an optional package"
# Lets the ranks share a GPU, if there is only one.
tpembed.init_mesh(share_gpu=True)
folder = sys.argv[1]
for sys.argv in (
    ["examples/trainer.py", "--output_dir", f"{folder}/trainer", "--max_steps", "4", "--logging_steps", "1"],
    ["examples/accelerate_loop.py", "--save", f"{folder}/accelerate", "--steps", "4"],
):
    runpy.run_path(sys.argv[0], run_name="__main__")
