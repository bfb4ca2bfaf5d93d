"""What the ranks are doing, and why they failed or stand still."""
