"""Backends by name: built in, registered, or offered by an installed package."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from launchlib.backends.base import Backend
from launchlib.backends.builtin import Gloo, Nccl, Smddp
from launchlib.backends.ucc import Ucc
from launchlib.errors import SpecError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_registered: dict[str, Backend] = {backend.name: backend for backend in (Gloo(), Nccl(), Smddp(), Ucc())}


def register(backend: Backend | Callable[[], Backend], *, replace: bool = False) -> None:
    """Make ``backend``, an instance or a class, available as ``Launcher(backend=NAME)`` under its name.

    Raises SpecError if that name is taken, unless you pass ``replace``.
    """
    instance = to_instance(backend, repr(backend))
    if instance.name in _registered and not replace:
        raise SpecError(f"a backend named {instance.name!r} exists already; pass replace=True to replace it")
    _registered[instance.name] = instance


def get(name: str) -> Backend:
    """Return the backend of that ``name``. Raises SpecError if there is none.

    An installed package's backend is loaded only now, so a broken one harms no other.
    """
    if name in _registered:
        return _registered[name]
    offers = {point.value: point for point in _entry_points() if point.name == name}
    if not offers:
        raise SpecError(f"there is no backend {name!r}; choose 'auto', None or one of {', '.join(names())}")
    if len(offers) > 1:
        raise SpecError(
            f"several packages offer the backend {name!r} ({', '.join(offers)}); uninstall all but one"
        )
    [(source, point)] = offers.items()
    try:
        loaded = point.load()
    except Exception as error:
        raise SpecError(f"the backend {name!r} failed to load from {source}: {error!r}") from error
    return to_instance(loaded, source)


def names() -> list[str]:
    """Return the names of all backends: built in, registered, or offered by an installed package."""
    return sorted({*_registered, *(point.name for point in _entry_points())})


def _entry_points() -> list[EntryPoint]:
    from importlib.metadata import entry_points

    return list(entry_points(group="launchlib.backends"))


def to_instance(given: object, source: str) -> Backend:
    backend = given() if callable(given) else given
    if not isinstance(backend, Backend):
        raise SpecError(f"{source} is not a Backend, nor a class or function that makes one")
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or name in ("", "auto"):
        raise SpecError(f"{source} needs a name, other than 'auto'")
    for member in ("modules", "programs", "libraries"):
        if isinstance(value := getattr(backend, member), str):
            raise SpecError(f"{member} of the backend {name} must be a list; write [{value!r}]")
    return backend
