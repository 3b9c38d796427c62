"""What every op shares: primitives, the choice of implementation, custom calls and sharding."""
