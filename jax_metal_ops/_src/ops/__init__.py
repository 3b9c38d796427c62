"""From the public functions' arguments to primitives: checks, dtypes and composition."""
