"""Pure functions: environment to placement, and placements to plan."""
