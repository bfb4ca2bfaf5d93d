"""A rank that only says who it is. It imports no torch, so it starts at once."""

from common import record

record()
