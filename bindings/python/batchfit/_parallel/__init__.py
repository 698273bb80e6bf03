"""One object for each way of training, so that a step has no branch on it.

No collective runs where a fault can strike: each rank recovers its own slices, and the ranks come
to a sync point on the CPU before and after whatever they do together."""
