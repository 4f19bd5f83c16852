"""What all training methods share: the job, the loop, the optimiser and checkpoints."""
