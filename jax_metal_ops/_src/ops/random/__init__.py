"""Fills that draw from a random key."""
