"""Running compiled code eagerly for a while.

A compiled graph ignores a block's new forward, or is compiled again for it. And it saves its
activations only at its end, when they have all had to fit.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch._higher_order_ops import utils as operators

from .._replace import replacing, undoing


@contextmanager
def running_eagerly() -> Iterator[None]:
    """Operators that take functions, such as torch.cond and flex_attention, still use the compiler.
    Even in an eager program they need it, to find the tensors that those functions name."""
    if not hasattr(torch.compiler, "set_stance"):
        yield
        return
    from torch._dynamo import eval_frame

    prepare = getattr(operators, "_set_compilation_env", nullcontext)

    @contextmanager
    def prepare_with_compiler() -> Iterator[None]:
        with torch.compiler.set_stance("default"), prepare():
            yield

    with (
        undoing(partial(eval_frame._set_stance, eval_frame._stance)),
        replacing(operators, _set_compilation_env=prepare_with_compiler),
    ):
        torch.compiler.set_stance("force_eager")
        yield
