"""The commands `info`, `check`, `bench` and `tune`, and the function `explain`."""
