"""A host's file handlers, reached as over the wire but in this process."""

import asyncio
import json

from launchlib.agent import files_in, files_out, uv_store  # noqa: F401 - they answer the orders
from launchlib.errors import HostError
from launchlib.protocol.orders import Order
from launchlib.protocol.reports import Answered


class FileHost:
    """An ``ask``. ``before(order)`` runs ahead of each."""

    def __init__(self, before=lambda order: None):
        self.before = before
        self.ops = []
        self.moved = 0

    async def __call__(self, order):
        self.before(order)
        self.ops.append(order.op)
        try:
            answer = await asyncio.to_thread(self._carried(order, Order).handle)
        except Exception as error:
            raise HostError({"host": str(error)}) from error
        return self._carried(Answered.of("0", answer), Answered).value

    def _carried(self, message, conversation):
        fields, blob = message.taken_apart()
        head = json.dumps(fields)
        assert len(head) + len(blob) < 4_200_000
        self.moved += len(blob)
        return conversation.from_parts(json.loads(head), blob)


def write(root, files):
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
