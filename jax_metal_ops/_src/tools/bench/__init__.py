"""The `bench` command.

By default it times the kernels on fixed cases and prints a table: see `report.py` and `rows.py`.
With `--sweep`, it times the default choice on random cases inside ordinary expressions: see
`sweep.py`, `trials.py` and `programs.py`. Both take their cases from `_src/cases`.
"""
