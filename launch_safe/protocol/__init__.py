"""Declares all that passes between processes: store keys, messages, variables and exit codes.

Annotations here are evaluated at run time, also by Python 3.9. So they say `Optional[X]`.
"""
