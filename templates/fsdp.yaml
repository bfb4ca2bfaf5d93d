# Accelerate's config for FSDP2 with sharded checkpoints, for --config_file.
# trainer.save_model() gathers the final model in rank 0's memory. All ranks must call it.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_processes: null  # one per GPU; the nodes and the address come from the scheduler
fsdp_config:
  fsdp_version: 2  # needs Accelerate 1.6 and torch 2.6, or later
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_cpu_ram_efficient_loading: true
