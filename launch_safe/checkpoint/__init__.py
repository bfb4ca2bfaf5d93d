"""Disks and checkpoints. Nothing here knows a training framework."""
