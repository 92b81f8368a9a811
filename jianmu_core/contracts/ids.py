"""Random ids."""

import os
import random

# `uuid.uuid4()` takes four times as long, which shows when spawning. Ids are not secrets.
_random = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)

_KEPT_BITS = ~(0xF << 76 | 0x3 << 62)
_VERSION_4_BITS = 0x4 << 76 | 0x2 << 62


def new_id() -> str:
    """A version 4 UUID, as text."""
    digits = (_random.getrandbits(128) & _KEPT_BITS | _VERSION_4_BITS).to_bytes(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"
