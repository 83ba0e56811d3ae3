#!/usr/bin/env bash
# Run once on every node. Arguments go to examples/train.py. Keep --tp within one node's GPUs.
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/multi_node.sh --tp 8
set -euo pipefail
: "${NNODES:?set it to the number of nodes}"
: "${NODE_RANK:?set it to the index of this node, from 0}"
: "${MASTER_ADDR:?set it to the address of node 0}"
python=${PYTHON:-python3}
ranks=${NPROC:-$("$python" -c 'import torch; print(torch.cuda.device_count() or 2)')}
job=("$(dirname "$0")/../examples/train.py" "$@")
# torchrun expands $$ and $local_rank in a job's arguments, so each $ is doubled.
exec "$python" -m torch.distributed.run --nnodes "$NNODES" --node-rank "$NODE_RANK" --nproc-per-node "$ranks" \
  --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}" \
  -- "${job[@]//\$/\$\$}"
