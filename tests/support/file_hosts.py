"""A host's file handlers, reached as over the wire but in this process."""

import asyncio
import json

from launchlib.agent.files import HANDLERS
from launchlib.errors import HostError


class FileHost:
    """An ``ask``. ``before(op, fields)`` runs ahead of each request."""

    def __init__(self, before=lambda op, fields: None):
        self.before = before
        self.ops = []
        self.moved = 0

    async def __call__(self, op, fields, blob):
        self.before(op, fields)
        self.ops.append(op)
        request = json.dumps(fields)
        try:
            answer, data = await asyncio.to_thread(HANDLERS[op], json.loads(request), blob)
        except Exception as error:
            raise HostError({"host": str(error)}) from error
        reply = json.dumps(answer)
        assert max(len(request) + len(blob), len(reply) + len(data)) < 4_200_000
        self.moved += len(blob) + len(data)
        return json.loads(reply), data


def write(root, files):
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
