"""Runs the Metal path on Linux. docs/verification.md describes the parts."""
