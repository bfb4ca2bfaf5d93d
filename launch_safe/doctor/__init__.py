"""`launch-safe doctor`: a job whose ranks measure the site, and pure functions that judge it.

Import nothing here: this file runs before `__main__` has made imports safe.
"""
