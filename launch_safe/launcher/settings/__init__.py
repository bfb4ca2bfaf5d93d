"""What the user asked for: the command line, Accelerate's reading of it, and config files."""
