"""A folder for each family of ops. An op is one definition: see core/op.py."""
