"""Runs the script named by its first argument, on a machine with fewer GPUs than ranks."""

import runpy
import sys

import tpembed

tpembed.init_mesh(share_gpu=True)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
