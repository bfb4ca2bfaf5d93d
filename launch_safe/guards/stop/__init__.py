"""The `stop` guard and `should_stop`: a last save before a deadline, or after a signal."""
