#!/usr/bin/env bash
# Train on this machine: a rank for each GPU, or two CPU ranks if there is none. Arguments go to examples/train.py.
#   NPROC=4 launch/single_node.sh --tp 4 --text book.txt
#   MAX_RESTARTS=3 launch/single_node.sh --save run --save-every 50 --resume
set -euo pipefail
python=${PYTHON:-python3}
ranks=${NPROC:-$("$python" -c 'import torch; print(torch.cuda.device_count() or 2)')}
job=("$(dirname "$0")/../examples/train.py" "$@")
# torchrun expands $$ and $local_rank in a job's arguments, so each $ is doubled.
exec "$python" -m torch.distributed.run --nnodes 1 --nproc-per-node "$ranks" --max-restarts "${MAX_RESTARTS:-0}" \
  --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
  -- "${job[@]//\$/\$\$}"
