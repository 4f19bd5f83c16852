# Several machines. Run the same command on each, with its own --machine_rank and the first one's --main_process_ip.
# Add --shard to the stage's settings to split the model over all GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # over all machines
main_process_port: 29500
rdzv_backend: static
same_network: true
