# One machine, with a whole copy of the model on each GPU. --num_processes N overrides the count.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
