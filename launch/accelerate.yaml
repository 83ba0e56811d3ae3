# accelerate launch --config_file launch/accelerate.yaml examples/accelerate_loop.py
# It starts CPU ranks on a machine without GPUs. num_processes is the product of the three sizes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_port: 0
mixed_precision: "no"
parallelism_config:
  parallelism_config_tp_size: 2
  parallelism_config_dp_shard_size: 1
  parallelism_config_dp_replicate_size: 1
