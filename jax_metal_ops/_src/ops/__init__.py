"""Each folder here defines one family of ops. primitives/op.py says what an op must give."""
