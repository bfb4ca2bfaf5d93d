# Accelerate's config for DeepSpeed ZeRO-2, for --config_file.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
num_processes: null  # one per GPU; the nodes and the address come from the scheduler
deepspeed_config:
  deepspeed_multinode_launcher: standard
  zero_stage: 2
  offload_optimizer_device: none
  offload_param_device: none
