from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replacing(owner: object, **methods: Any) -> Iterator[None]:
    """Gives one object other methods for a while. Its class is left alone."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in methods if name in attributes}
    attributes.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del attributes[name]
        attributes.update(before)
