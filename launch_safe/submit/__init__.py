"""Builds the wrappers' srun, mpirun and sbatch commands, and supervises them. No torch."""
