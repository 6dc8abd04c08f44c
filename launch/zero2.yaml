# accelerate launch --config_file launch/zero2.yaml --num_processes N launch/grpo.py recipe=...
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
