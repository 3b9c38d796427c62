"""Runs the Metal path on Linux. docs/verification.md explains how the parts fit together."""
