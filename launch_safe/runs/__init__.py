"""What is kept of a run between its attempts, and for `status` and `report`. No torch."""
