# Accelerate's config for data parallel in bf16, for --config_file.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_processes: null  # one per GPU; the nodes and the address come from the scheduler
