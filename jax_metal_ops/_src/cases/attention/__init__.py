"""The cases and the oracle of attention."""
