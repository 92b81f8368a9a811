"""A store's URL: what is for libpq, and what is for Jianmu.

When a URL is malformed, any piece of it may be a piece of the password. So the errors here never
quote it, and libpq's own, which do, are not passed on.
"""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from jianmu_core import ConfigError

_URL = re.compile(r"postgres(?:ql)?://((?:[^@/]*@)?[^@?]*)(?:\?([^@]*))?", re.IGNORECASE)
_HOW_TO_WRITE = (
    "Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE?NAME=VALUE, and percent-encode "
    "any @, /, &, % or space inside a part."
)
_DEFAULTS = {"schema": "jianmu", "lease": "6", "timeout": "30", "pool": "4"}
_LIBPQ_DEFAULTS = {
    "connect_timeout": "5",
    "fallback_application_name": "jianmu",
    # Firewalls forget quiet connections long before the system's two hours are up.
    "keepalives_idle": "30",
}


@dataclass(frozen=True)
class Address:
    """Where the store is, and how patient to be with it."""

    conninfo: str = field(repr=False)
    label: str
    """How errors name the database."""
    schema: str
    lease: float
    """Seconds for which a silent owner keeps its sessions."""
    timeout: float
    """Seconds to wait for the answer to a statement."""
    pool: int
    """The most connections for reads and commands."""

    @classmethod
    def parse(cls, url: str) -> Address:
        """Read a libpq URL that may also have the parameters in `_DEFAULTS`."""
        if (parts := _URL.fullmatch(url.strip())) is None:
            raise ConfigError(f"The PostgreSQL URL is malformed. {_HOW_TO_WRITE}")
        ours, theirs = dict(_DEFAULTS), []
        for pair in filter(None, (parts[2] or "").split("&")):
            name, _, value = pair.partition("=")
            if name in ours:
                ours[name] = unquote(value)
            else:
                theirs.append(pair)
        given = _libpq_parameters(parts[1], theirs)
        place = ":".join(filter(None, (given.get("host", "the default host"), given.get("port"))))
        database = f" database {given['dbname']!r}" if "dbname" in given else ""
        defaults = dict(_LIBPQ_DEFAULTS)
        if os.environ.get("PGCONNECT_TIMEOUT"):  # A parameter would override the variable.
            del defaults["connect_timeout"]
        return cls(
            conninfo=make_conninfo(**{**defaults, **given, "client_encoding": "UTF8"}),
            label=f"PostgreSQL{database} at {place}",
            schema=_schema(ours["schema"]),
            lease=_number(ours, "lease", float),
            timeout=_number(ours, "timeout", float),
            pool=int(_number(ours, "pool", int)),
        )


def _libpq_parameters(location: str, pairs: list[str]) -> dict[str, str]:
    try:
        parsed = conninfo_to_dict(f"postgresql://{location}?{'&'.join(pairs)}")
    except (psycopg.Error, UnicodeError):
        raise ConfigError(
            "The PostgreSQL URL is malformed, or has a parameter that is neither libpq's nor one "
            f"of {', '.join(_DEFAULTS)}. {_HOW_TO_WRITE}"
        ) from None
    given = {name: str(value) for name, value in parsed.items()}
    if not re.fullmatch(r"\d{0,5}(,\d{0,5})*", given.get("port", "")):
        raise ConfigError(f"The PostgreSQL URL's port is not a number. {_HOW_TO_WRITE}")
    return given


def _schema(name: str) -> str:
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", name):
        raise ConfigError(
            "In the PostgreSQL URL, schema must be up to 63 lower-case letters, digits and "
            "underscores, and must not start with a digit."
        )
    return name


def _number(settings: dict[str, str], name: str, kind: type[float] | type[int]) -> float:
    try:
        number = kind(settings[name])
    except ValueError:
        number = math.nan
    if not 1 <= number <= 3600:
        what = "a whole number" if kind is int else "a number of seconds"
        raise ConfigError(f"In the PostgreSQL URL, {name} must be {what} from 1 to 3600.")
    return number
