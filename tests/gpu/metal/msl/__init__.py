"""A stand-in for Apple's compiler: a strict check of MSL, and a build of it for the emulator."""
