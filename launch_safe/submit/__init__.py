"""Builds srun, mpirun, sbatch and ssh command lines, and asks Slurm about the job. No torch."""
