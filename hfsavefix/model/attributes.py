"""Replaces attributes of one live object for a while. Its class is left alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    own = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name, value in attributes.items():
            if vars(owner).get(name) is value:  # or else the script has set its own since
                delattr(owner, name)
                if name in own:
                    vars(owner)[name] = own[name]
