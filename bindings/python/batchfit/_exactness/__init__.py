"""Checks that slices and rollbacks leave the result as it is."""
