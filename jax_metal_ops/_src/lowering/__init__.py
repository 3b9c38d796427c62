"""From a primitive to StableHLO: a custom call, one for each shard, or plain JAX."""
