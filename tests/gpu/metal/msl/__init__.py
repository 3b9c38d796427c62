"""Stands in for Apple's compiler: checks MSL strictly, and compiles it for the emulator."""
