"""Interrupts at seeded random points of a step, after each of which the tuner must work.

Usage: python tests/python/interrupts.py COUNT
"""

import copy
import gc
import logging
import random
import signal
import sys
import warnings
from collections import Counter

import batchfit
import torch
import torch.nn.functional as F
from support import limited, plain_step
from torch import nn

KINDS = ("whole", "sliced", "checked", "remedies", "attempts", "backward", "map")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.linear(x).tanh()


def loss_of(model):
    return lambda batch: F.cross_entropy(model(batch[0]), batch[1])


def momentum_sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)


def state_of(model, optimizer):
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])


def is_close(found, expected):
    try:
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)
    except AssertionError:
        return False
    return True


def read_modes(model):
    return (
        torch.is_grad_enabled(),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        torch._dynamo.eval_frame._stance.stance,
        signal.getsignal(signal.SIGINT),
        len(warnings.filters),
        [name for name, module in model.named_modules() if "forward" in vars(module)],
    )


def run_traced(work, stop):
    """Raises KeyboardInterrupt at the line of that number, in any file. Gives the lines run."""
    lines = 0

    def trace(_frame, event, _argument):
        nonlocal lines
        lines += event == "line"
        if lines == stop:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return lines


class Run:
    def __init__(self, kind, guard, policy):
        self.kind, self.model = kind, nn.Sequential(Block(), Block()).double()
        self.optimizer = momentum_sgd(self.model)
        self.batch = torch.randn(6, 4).double(), torch.tensor([0, 1, -100, 2, 3, -100])
        self.options = {"update_guard": guard, "max_wait_seconds": 0}
        self.options |= {"policy": policy} if kind == "remedies" else {}
        self.tuner = batchfit.Tuner(self.model, self.optimizer, **self.options)
        plain_step(self.optimizer, loss_of(self.model), self.batch)

    def step(self):
        tuner, most = self.tuner, 6 if self.kind in ("whole", "remedies") else 3
        loss_fn = limited(loss_of(self.model), most)
        if self.kind == "attempts":
            for part in tuner.attempts(self.batch):
                with part:
                    part.backward(loss_fn(part.batch))
        elif self.kind == "backward":
            tuner.backward(loss_fn, self.batch)
            tuner.update()
        elif self.kind == "map":
            tuner.map(limited(lambda batch: self.model[0].linear(batch[0]), 3), self.batch)
        else:
            tuner.step(loss_fn, self.batch)

    def renew(self):
        if self.kind == "checked":
            self.tuner = batchfit.Tuner(self.model, self.optimizer, **self.options)

    def expect(self):
        """The state now, and after the plain loop's step."""
        before = state_of(self.model, self.optimizer)
        plain = nn.Sequential(Block(), Block()).double()
        optimizer = momentum_sgd(plain)
        plain.load_state_dict(before[0])
        optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))
        if self.kind != "map":
            plain_step(optimizer, loss_of(plain), self.batch)
        return before, state_of(plain, optimizer)

    def interrupt(self, line):
        """Gives how the step ended."""
        self.renew()
        (before, after), modes, ending = self.expect(), read_modes(self.model), "finished"
        try:
            run_traced(self.step, line)
        except KeyboardInterrupt:
            ending = "interrupted"
        except batchfit.TornUpdate:
            assert self.options["update_guard"] != "snapshot"
            ending = "torn"
        assert read_modes(self.model) == modes, (read_modes(self.model), modes)
        found = state_of(self.model, self.optimizer)
        allowed = [before, after]
        if self.kind == "backward":
            allowed.append([{**before[0], **dict(self.model.named_buffers())}, before[1]])
            self.model.zero_grad()
        assert ending == "torn" or any(is_close(found, each) for each in allowed), "half a step"
        _, after = self.expect()
        self.step()
        assert is_close(state_of(self.model, self.optimizer), after), "the next step is wrong"
        gc.collect(0)
        assert read_modes(self.model) == modes, "a mode has changed later"
        return ending


def interrupt_often(kind, guard, count, folder):
    policy = folder / "remedies.lua"
    policy.write_text(
        "return { plan = function() return { remedies = "
        '{ "recompute", offload = 4, offload_optimizer = 8 } } end }'
    )
    torch.manual_seed(0)
    chance, run, endings = random.Random(kind + guard), Run(kind, guard, policy), Counter()
    for _ in range(5):
        run.step()
    run.renew()
    lines = run_traced(run.step, -1)
    for _ in range(count):
        line = chance.randint(1, lines)
        try:
            endings[run.interrupt(line)] += 1
        except Exception as error:
            raise AssertionError(f"{kind}, {guard}, at line {line}: {error!r}") from error
    return endings


def main():
    import tempfile
    from pathlib import Path

    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    cases = [(kind, guard) for kind in KINDS for guard in ("auto", "snapshot")]
    with tempfile.TemporaryDirectory() as folder:
        each = -(-int(sys.argv[1]) // len(cases))
        print(dict(sum((interrupt_often(*case, each, Path(folder)) for case in cases), Counter())))


if __name__ == "__main__":
    main()
