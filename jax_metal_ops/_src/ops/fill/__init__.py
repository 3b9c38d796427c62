"""The ops that write each element as a function of its index."""
