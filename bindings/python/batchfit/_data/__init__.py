"""Cutting batches, and putting the slices' losses and outputs together again."""
