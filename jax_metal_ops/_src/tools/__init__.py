"""The commands `info`, `check` and `bench`, and `explain`."""
