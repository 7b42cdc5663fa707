"""What every kind of message has. Type checkers see dataclasses; making real ones would slow each start."""

from __future__ import annotations

import marshal

TYPE_CHECKING = False  # So would importing typing.
if TYPE_CHECKING:
    from typing import Any, Callable, ClassVar, TypeVar
    from typing import Generic as Generic

    from typing_extensions import Self, dataclass_transform

    T = TypeVar("T")
else:
    T = None

    class Generic:
        def __class_getitem__(cls, _):
            return cls

    def dataclass_transform(**_):
        return lambda cls: cls


@dataclass_transform(kw_only_default=True)
class Fields:
    def __init__(self, **fields: object) -> None:
        self.__dict__ = fields


class Message(Fields):
    """A direct subclass is one direction of a conversation, and the classes below it are its kinds.

    A kind travels under its class's name, or under ``op``. A ``blob`` travels as it is, beside the fields.
    """

    op: ClassVar[str]
    kinds: ClassVar[dict[str, type[Any]]]
    handle: ClassVar[Callable[..., Any]]
    blob: bytes = b""

    def __init_subclass__(cls, op: str = "") -> None:
        if Message in cls.__bases__:
            cls.kinds = {}
        cls.op = op or cls.__name__
        cls.kinds[cls.op] = cls

    @classmethod
    def handler(cls, method: Callable[[Any, Self], None]) -> None:
        """Decorates the method to which ``deliver`` hands this kind."""
        cls.handle = method

    def deliver(self, receiver: object) -> None:
        type(self).handle(receiver, self)

    def taken_apart(self) -> tuple[dict[str, Any], bytes]:
        fields = {**vars(self), "op": self.op}
        return fields, fields.pop("blob", b"")

    @classmethod
    def from_parts(cls, fields: dict[str, Any], blob: bytes = b"") -> Self:
        """A kind from a later version arrives as the conversation's own class."""
        message: Self = cls.kinds.get(fields.get("op", ""), cls)(**{**fields, "blob": blob})
        return message


def frame(head: bytes, blob: bytes = b"") -> bytes:
    return b"".join((len(head).to_bytes(4, "big"), len(blob).to_bytes(8, "big"), head, blob))


def local_frame(message: Message) -> bytes:
    """For a host's own processes, which can use marshal without importing anything.

    ``fds`` maps the numbers that descriptors are to have to the sender's own. Only the former are written.
    """
    fields, blob = message.taken_apart()
    return frame(marshal.dumps({**fields, "fds": [*fields.get("fds", ())]}, 4), blob)
