"""Data-parallel steps. No collective runs where a fault can strike: each rank recovers its own
slices, and the ranks meet on the CPU before and after whatever they do together."""
