"""The signatures of `ctx.effect`, for type checkers.

A function's arguments are checked, except where its own keywords are mixed with the options or it
takes an `idempotency_key`, which Python's types cannot express.
"""

# The forms overlap on purpose: the first that fits decides.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from typing import Any, ParamSpec, Protocol, TypeVar, TypeVarTuple, cast, overload

from jianmu_core.tree.protocols import Pending

P = ParamSpec("P")
Args = TypeVarTuple("Args")
T = TypeVar("T")
R = TypeVar("R", covariant=True)


class _Key(Protocol[R]):
    def __call__(self, *, idempotency_key: str) -> R: ...


class _OneAndKey(Protocol[R]):
    def __call__(self, a: Any, /, *, idempotency_key: str) -> R: ...


class _TwoAndKey(Protocol[R]):
    def __call__(self, a: Any, b: Any, /, *, idempotency_key: str) -> R: ...


class _ThreeAndKey(Protocol[R]):
    def __call__(self, a: Any, b: Any, c: Any, /, *, idempotency_key: str) -> R: ...


TakesKey = _Key[T] | _OneAndKey[T] | _TwoAndKey[T] | _ThreeAndKey[T]


class ArgumentsDoNotFit:
    """What a call gives whose arguments do not fit its function. Awaiting it is a type error."""


class EffectCall(Protocol):
    """`ctx.effect`. Each form comes twice: for an async function, and for a sync one."""

    @overload
    def __call__(
        self,
        function: Callable[[*Args], Awaitable[T]],
        /,
        *args: *Args,
        retry_safe: bool = ...,
        needs_approval: bool = ...,
        timeout: float | None = ...,
        call_key: Hashable = ...,
    ) -> Pending[T]: ...

    @overload
    def __call__(
        self,
        function: Callable[[*Args], T],
        /,
        *args: *Args,
        retry_safe: bool = ...,
        needs_approval: bool = ...,
        timeout: float | None = ...,
        call_key: Hashable = ...,
    ) -> Pending[T]: ...

    @overload
    def __call__(
        self, function: TakesKey[Awaitable[T]], /, *args: Any, **keywords: Any
    ) -> Pending[T]: ...

    @overload
    def __call__(self, function: TakesKey[T], /, *args: Any, **keywords: Any) -> Pending[T]: ...

    # Without these, wrong positional arguments would pass for the mixed forms below.

    @overload
    def __call__(
        self,
        function: Callable[..., Any],
        /,
        *args: Any,
        retry_safe: bool,
        needs_approval: bool = ...,
        timeout: float | None = ...,
        call_key: Hashable = ...,
    ) -> ArgumentsDoNotFit: ...

    @overload
    def __call__(
        self,
        function: Callable[..., Any],
        /,
        *args: Any,
        needs_approval: bool,
        timeout: float | None = ...,
        call_key: Hashable = ...,
    ) -> ArgumentsDoNotFit: ...

    @overload
    def __call__(
        self,
        function: Callable[..., Any],
        /,
        *args: Any,
        timeout: float | None,
        call_key: Hashable = ...,
    ) -> ArgumentsDoNotFit: ...

    @overload
    def __call__(
        self, function: Callable[..., Any], /, *args: Any, call_key: Hashable
    ) -> ArgumentsDoNotFit: ...

    @overload
    def __call__(
        self,
        function: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        retry_safe: bool,
        **keywords: Any,
    ) -> Pending[T]: ...

    @overload
    def __call__(
        self, function: Callable[..., T], /, *args: Any, retry_safe: bool, **keywords: Any
    ) -> Pending[T]: ...

    @overload
    def __call__(
        self,
        function: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        needs_approval: bool,
        **keywords: Any,
    ) -> Pending[T]: ...

    @overload
    def __call__(
        self,
        function: Callable[..., T],
        /,
        *args: Any,
        needs_approval: bool,
        **keywords: Any,
    ) -> Pending[T]: ...

    @overload
    def __call__(
        self,
        function: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        timeout: float | None,
        **keywords: Any,
    ) -> Pending[T]: ...

    @overload
    def __call__(
        self,
        function: Callable[..., T],
        /,
        *args: Any,
        timeout: float | None,
        **keywords: Any,
    ) -> Pending[T]: ...

    @overload
    def __call__(
        self,
        function: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        call_key: Hashable,
        **keywords: Any,
    ) -> Pending[T]: ...

    @overload
    def __call__(
        self, function: Callable[..., T], /, *args: Any, call_key: Hashable, **keywords: Any
    ) -> Pending[T]: ...

    @overload
    def __call__(
        self, function: Callable[P, Awaitable[T]], /, *args: P.args, **keywords: P.kwargs
    ) -> Pending[T]: ...

    @overload
    def __call__(
        self, function: Callable[P, T], /, *args: P.args, **keywords: P.kwargs
    ) -> Pending[T]: ...


def typed_as_effect(method: Callable[..., Any]) -> EffectCall:
    """Give a method these signatures. It stays the same method."""
    return cast("EffectCall", method)
