"""One object for each way of training, so that a step has no branch on it.

Where no collective runs inside the slices, each rank recovers its own, and the ranks come to a sync
point on the CPU before and after whatever they do together. Elsewhere, see lockstep.py."""
