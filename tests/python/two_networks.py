"""Two ranks with a network each, joined by one cable. Start it in a new network namespace."""

import os
import subprocess
import sys
import time
from datetime import timedelta

ADDRESSES = "192.0.2.1", "192.0.2.2"
TIMEOUT_SECONDS = 8
DEADLINE_SECONDS = 2 * TIMEOUT_SECONDS + 2
SKIPPED = 77


def ip(words):
    return subprocess.call(["ip", *words.split()])


def train(rank):
    for words in ("link set lo up", f"addr add {ADDRESSES[rank]}/24 dev end{rank}"):
        assert ip(words) == 0
    assert ip(f"link set end{rank} up") == 0

    import batchfit
    import pytest
    import torch.distributed as dist
    from sharded import Run

    # Only gloo is told which network to use.
    os.environ["GLOO_SOCKET_IFNAME"] = f"end{rank}"
    store = dist.TCPStore(ADDRESSES[0], 29500, 2, rank == 0, timedelta(seconds=120))
    dist.init_process_group("gloo", None, timedelta(seconds=TIMEOUT_SECONDS), 2, rank, store)
    del os.environ["GLOO_SOCKET_IFNAME"]
    run = Run("FSDP2")

    def fail_whole(_module, inputs):
        if rank == 1 and len(inputs[0]) > 4:
            raise MemoryError

    run.model.blocks[1].register_forward_pre_hook(fail_whole)
    assert [run.step().slices for _ in range(2)] == [(4, 4)] * 2
    run.assert_plain_weights()

    def cut(*_):
        assert rank == 0 or ip("link set end1 down") == 0

    run.model.blocks[0].up.register_forward_hook(cut)
    started = time.monotonic()
    with pytest.raises(batchfit.Error, match=f"rank {1 - rank} .*contact is lost"):
        run.step()
    assert time.monotonic() - started < DEADLINE_SECONDS
    print(f"rank {rank} names rank {1 - rank}", flush=True)


def main():
    if sys.argv[1:]:
        os.write(int(sys.argv[1]), b"1")
        sys.stdin.readline()
        train(1)
        os._exit(0)
    ready, telling = os.pipe()
    command = ["unshare", "--net", sys.executable, __file__, str(telling)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[telling]) as other:
        try:
            os.close(telling)
            os.read(ready, 1)
            if ip(f"link add end0 type veth peer name end1 netns {other.pid}"):
                sys.exit(SKIPPED)
            other.stdin.close()
            train(0)
            os._exit(other.wait())
        finally:
            other.kill()


if __name__ == "__main__":
    main()
