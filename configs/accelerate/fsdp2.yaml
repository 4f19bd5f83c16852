# One machine, with the model's layers split over its GPUs. --num_processes N overrides the count.
# align chooses the wrapping, the loading and the saving itself, so Accelerate's options for those are not needed.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
