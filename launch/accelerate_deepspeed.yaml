# accelerate launch --config_file launch/accelerate_deepspeed.yaml examples/accelerate_deepspeed.py
# The script's mesh sets the TP size, so there is no parallelism_config.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
main_process_port: 0
mixed_precision: bf16
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: 2
  gradient_clipping: 1.0
