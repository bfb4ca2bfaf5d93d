"""Helpers that know nothing of jobs: output, threads, polling, files, processes and sockets."""
