"""A volume's names and attributes, in the catalog. No name in it is ever a path on the host."""

import errno
import os
import secrets
import stat
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from agentenv.errors import FileError
from agentenv.storage.catalog.schema import volume_entries as entries
from agentenv.storage.catalog.schema import volume_nodes as nodes
from agentenv.storage.catalog.schema import volumes

MAX_NAME_BYTES = 255
# What a node counts for, besides its content.
_NODE_BYTES = 4096
_MAX_LINKS_FOLLOWED = 40


def refusal(code: int) -> FileError:
    """Return the FileError for an errno."""
    return FileError(code, os.strerror(code))


@dataclass(frozen=True)
class Node:
    """A file, directory or symbolic link in a volume."""

    id: int
    volume_id: str
    mode: int
    uid: int
    gid: int
    size: int
    links: int
    modified_ns: int
    changed_ns: int
    # A directory's parent. The root is its own parent.
    parent: int
    # A symbolic link's target.
    target: bytes

    @property
    def is_directory(self) -> bool:
        """Whether the node is a directory."""
        return stat.S_ISDIR(self.mode)


class Tree:
    """One volume within one transaction. Afterwards the content of the nodes in `freed` can go."""

    def __init__(self, db: Connection, volume_id: str, limit: int) -> None:
        self.freed: list[int] = []
        self._db = db
        self._volume_id = volume_id
        self._limit = limit

    def _volume(self) -> Any:
        row = self._db.execute(select(volumes).filter_by(id=self._volume_id)).first()
        if not row:
            raise refusal(errno.ESTALE)
        return row

    def root(self) -> Node:
        """Return the root directory."""
        return self.get(self._volume().root)

    def used_bytes(self) -> int:
        """Return how much the volume counts against its limit."""
        return int(self._volume().used_bytes)

    def get(self, number: int) -> Node:
        """Return a node by its number, or raise ESTALE."""
        query = select(nodes).filter_by(id=number, volume_id=self._volume_id)
        row = self._db.execute(query).first()
        if not row:
            raise refusal(errno.ESTALE)
        return Node(**row._asdict())

    def find(self, directory: Node, name: bytes) -> Node | None:
        """Return a directory's entry, or None if it has none of this name."""
        if not directory.is_directory:
            raise refusal(errno.ENOTDIR)
        if name in (b".", b".."):
            return directory if name == b"." else self.get(directory.parent)
        number = self._db.scalar(select(entries.c.node).filter_by(parent=directory.id, name=name))
        return self.get(number) if number else None

    def child(self, directory: Node, name: bytes) -> Node:
        """Return a directory's entry, or raise ENOENT."""
        found = self.find(directory, name)
        if not found:
            raise refusal(errno.ENOENT)
        return found

    def walk(self, path: bytes, *, follow: bool = True) -> Node:
        """Look up a path. A link to an absolute path starts again from the volume's root."""
        at = self.root()
        left = [name for name in path.split(b"/")[::-1] if name]
        followed = 0
        while left:
            found = self.child(at, left.pop())
            if not stat.S_ISLNK(found.mode) or not (left or follow):
                at = found
            elif followed == _MAX_LINKS_FOLLOWED:
                raise refusal(errno.ELOOP)
            else:
                followed += 1
                left += [name for name in found.target.split(b"/")[::-1] if name]
                at = self.root() if found.target.startswith(b"/") else at
        return at

    def listing(self, directory: Node, after: int, count: int) -> list[tuple[int, bytes, int]]:
        """Return the number, name and node of `count` entries after `after`. Numbers only grow."""
        if not directory.is_directory:
            raise refusal(errno.ENOTDIR)
        query = select(entries.c.id, entries.c.name, entries.c.node).filter_by(parent=directory.id)
        query = query.where(entries.c.id > after).order_by(entries.c.id).limit(count)
        return [(row.id, row.name, row.node) for row in self._db.execute(query)]

    def _charge(self, size: int) -> None:
        if size > 0 and self.used_bytes() + size > self._limit:
            raise refusal(errno.EDQUOT)
        charge = update(volumes).values(used_bytes=volumes.c.used_bytes + size)
        self._db.execute(charge.filter_by(id=self._volume_id))

    def change(self, node: Node, **values: Any) -> Node:
        """Set a node's attributes, and charge a change of size to the volume."""
        if values.get("size", node.size) != node.size:
            self._charge(values["size"] - node.size)
        values["changed_ns"] = time.time_ns()
        self._db.execute(update(nodes).filter_by(id=node.id), values)
        return replace(node, **values)

    def new_node(self, mode: int, uid: int, gid: int, target: bytes = b"") -> Node:
        """Create a node that has no name yet."""
        self._charge(_NODE_BYTES)
        number = 1 + secrets.randbits(52)
        now = time.time_ns()
        node = Node(number, self._volume_id, mode, uid, gid, 0, 0, now, now, number, target)
        self._db.execute(insert(nodes), asdict(node))
        return node

    def link(self, directory: Node, name: bytes, node: Node) -> Node:
        """Give a node a name in a directory."""
        if self.find(directory, name):
            raise refusal(errno.EEXIST)
        if not 0 < len(name) <= MAX_NAME_BYTES or b"/" in name or b"\0" in name:
            raise refusal(errno.ENAMETOOLONG if len(name) > MAX_NAME_BYTES else errno.EINVAL)
        if node.links:
            self._charge(_NODE_BYTES)
        self._db.execute(insert(entries), {"parent": directory.id, "name": name, "node": node.id})
        self.change(directory, modified_ns=time.time_ns())
        return self.change(node, links=node.links + 1, parent=directory.id)

    def unlink(self, directory: Node, name: bytes) -> None:
        """Remove a name, and its node with the last name."""
        node = self.child(directory, name)
        if name in (b".", b".."):
            raise refusal(errno.EINVAL)
        if node.is_directory and node.links == 1 and self.listing(node, 0, 1):
            raise refusal(errno.ENOTEMPTY)
        self._db.execute(delete(entries).filter_by(parent=directory.id, name=name))
        self.change(directory, modified_ns=time.time_ns())
        self._charge(-_NODE_BYTES - (node.size if node.links == 1 else 0))
        if node.links > 1:
            self.change(node, links=node.links - 1)
        else:
            self._db.execute(delete(nodes).filter_by(id=node.id))
            self.freed.append(node.id)

    def drop_if_nameless(self, number: int | None = None) -> None:
        """Remove this node if it has no name, or with no number, every such node."""
        query = select(nodes).filter_by(volume_id=self._volume_id, links=0)
        query = query.filter_by(id=number) if number else query.where(nodes.c.id != self.root().id)
        for node in self._db.execute(query).all():
            self._charge(-_NODE_BYTES - node.size)
            self._db.execute(delete(nodes).filter_by(id=node.id))
            self.freed.append(node.id)

    def rename(self, source: Node, old: bytes, destination: Node, new: bytes) -> None:
        """Move an entry, in place of one that may already have the new name."""
        node = self.child(source, old)
        existing = self.find(destination, new)
        if existing and existing.id == node.id:
            return
        # A directory cannot move into itself.
        above = destination
        while above.id not in (above.parent, node.id):
            above = self.get(above.parent)
        if above.id == node.id:
            raise refusal(errno.EINVAL)
        if existing and existing.is_directory != node.is_directory:
            raise refusal(errno.EISDIR if existing.is_directory else errno.ENOTDIR)
        if existing:
            self.unlink(destination, new)
        self.link(destination, new, node)
        self.unlink(source, old)
