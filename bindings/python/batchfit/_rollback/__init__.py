"""Saving what an attempt may change, and restoring it."""
