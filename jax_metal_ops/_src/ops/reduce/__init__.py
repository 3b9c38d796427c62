"""The ops that give a few numbers for each line."""
