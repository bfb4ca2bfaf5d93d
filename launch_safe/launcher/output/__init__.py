"""The ranks' streams and log files."""
