"""`launch-safe doctor`: a job whose ranks measure the site, and pure functions that judge it."""
