"""Pure functions that read host lists, locate a launcher in its job, and plan the ranks."""
