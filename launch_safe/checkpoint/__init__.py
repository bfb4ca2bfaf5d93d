"""Saves, validates and resumes checkpoints. Only `layouts` knows a library's file names."""
