"""Reads clang's textual syntax tree, which is a tenth of the size of its JSON one."""

from __future__ import annotations

import re
from collections.abc import Iterator

_NODE = re.compile(r"^([| `]*)-(\S*)(.*)$", re.MULTILINE)
_TYPE = re.compile(r"'([^']*)'(?::'([^']*)')?")
_LOCATION = re.compile(r"(?:<|, |> )([^\s<>,']+|<stdin>):(\d+):\d+")


class Node:
    __slots__ = ("children", "kind", "offset", "parent", "text")

    def __init__(self, kind: str, text: str, offset: int, parent: Node | None):
        self.kind = kind
        self.text = text  # the rest of its line in the dump
        self.offset = offset  # of that line's end
        self.parent = parent
        self.children: list[Node] = []

    @property
    def written_type(self) -> str:
        match = _TYPE.search(self.text)
        return match[1] if match else ""

    @property
    def type(self) -> str:
        """The type with its outermost aliases resolved."""
        match = _TYPE.search(self.text)
        return match[2] or match[1] if match else ""

    @property
    def name(self) -> str:
        return self.text.partition(" '")[0].rpartition(" ")[2]

    @property
    def annotations(self) -> list[str]:
        return [c.text.split('"')[1] for c in self.children if c.kind == "AnnotateAttr"]

    def ancestors(self) -> Iterator[Node]:
        node = self.parent
        while node:
            yield node
            node = node.parent


def parse(dump: str, start: int) -> list[Node]:
    """The nodes from offset `start` on, in order, less the members that the compiler adds."""
    nodes, stack, hidden_below = [], [], None
    for match in _NODE.finditer(dump, start):
        indent, kind, text = match.groups()
        depth = len(indent) // 2
        if hidden_below is not None and depth > hidden_below:
            continue
        hidden_below = None
        if depth > len(stack) or (kind.endswith("Decl") and " implicit " in text):
            hidden_below = depth - (depth > len(stack))
            continue
        del stack[depth:]
        node = Node(kind, text, match.end(), stack[-1] if stack else None)
        if node.parent:
            node.parent.children.append(node)
        stack.append(node)
        nodes.append(node)
    return nodes


def locate(node: Node, dump: str) -> str:
    """The node's file and line. The dump omits either where it repeats the last one."""
    file = location = ""
    for name, line in _LOCATION.findall(dump, 0, node.offset):
        if name != "line":
            file = name
        if not file.endswith("metal_stdlib"):
            location = f"{file}:{line}"
    return location
