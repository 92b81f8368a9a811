"""A live web page for watching and steering Jianmu teams."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jianmu_studio.server import serve

__all__ = ["serve"]


def __getattr__(name: str) -> Any:
    # Every runtime imports this package, and only `serve` needs the web server.
    if name != "serve":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jianmu_studio.server import serve

    return serve
