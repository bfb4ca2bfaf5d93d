"""One launcher: meets the others, starts its ranks, and watches them."""
