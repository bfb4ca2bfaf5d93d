"""Pure functions that build srun, mpirun and ssh command lines."""
