"""`python -m jax_metal_ops bench` and `python -m jax_metal_ops check`."""

import sys

from jax_metal_ops._src.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
