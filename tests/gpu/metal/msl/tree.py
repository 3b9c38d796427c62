"""Reads the syntax tree that `clang -ast-dump` prints.

A kernel's tree has about 20,000 nodes, and the check needs few of them. So nothing is parsed in
advance: a node finds its parent and its children by searching the text for their indentation.
Clang can also print the tree as JSON, but that is ten times as large.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

_LINE = re.compile(r"(\n[| ]*)([|`])-(\S*)(.*)")
_TYPE = re.compile(r"'([^']*)'(?::'([^']*)')?")
_LOCATION = re.compile(r"(?:<|, |> )([^\s<>,']+|<stdin>):(\d+):\d+")


class Tree(dict):
    """Maps the offset of the newline before a node's line to that node."""

    def __init__(self, dump: str):
        self.dump = dump

    def __missing__(self, offset: int) -> Node:
        return self.setdefault(offset, Node(self, offset))

    def find(self, pattern: str, start: int) -> list[Node]:
        """Returns the nodes after offset `start` whose line, from its kind on, matches."""
        matches = re.compile(f"-(?<=[|`]-)(?:{pattern})").finditer(self.dump, start)
        return [self[self.dump.rfind("\n", 0, match.start())] for match in matches]


class Node:
    """One line of the dump. `kind` is its first word, and `text` is the rest."""

    def __init__(self, tree: Tree, offset: int):
        line = _LINE.match(tree.dump, offset)
        self._indent, self._branch, self.kind, self.text = line.groups()
        self._tree, self._end, self._parent = tree, line.end(), None

    @property
    def written_type(self) -> str:
        match = _TYPE.search(self.text)
        return match[1] if match else ""

    @property
    def type(self) -> str:
        """The node's type, with its outermost aliases resolved."""
        match = _TYPE.search(self.text)
        return match[2] or match[1] if match else ""

    @property
    def name(self) -> str:
        return self.text.partition(" '")[0].rpartition(" ")[2]

    @property
    def annotations(self) -> list[str]:
        return [child.text.split('"')[1] for child in self.children("AnnotateAttr")]

    @property
    def parent(self) -> Node | None:
        if self._parent is None and self._indent != "\n":
            branch = "|-" if self._indent.endswith("| ") else "`-"
            offset = self._tree.dump.rfind(self._indent[:-2] + branch, 0, self._end)
            self._parent = self._tree[offset]
        return self._parent

    def lineage(self) -> Iterator[Node]:
        """Yields the node itself, then its parent, and so on outwards."""
        node = self
        while node:
            yield node
            node = node.parent

    def children(self, kind: str = "") -> list[Node]:
        # Clang draws "`-" before a node's last child, and "|-" before the others.
        dump, indent = self._tree.dump, self._indent + ("| " if self._branch == "|" else "  ")
        if not dump.startswith(indent, self._end):
            return []
        last, offset, found = dump.find(f"{indent}`-", self._end), self._end - 1, []
        while (offset := dump.find(f"{indent}|-{kind}", offset + 1, last)) >= 0:
            found.append(self._tree[offset])
        return [*found, self._tree[last]] if dump.startswith(f"{indent}`-{kind}", last) else found

    def is_implicit(self) -> bool:
        """Whether the node is part of a declaration that the compiler added."""
        return any(" implicit " in n.text and n.kind.endswith("Decl") for n in self.lineage())

    def location(self) -> str:
        """Returns the file and line. Clang omits either if it is the same as the previous one."""
        file = location = ""
        for name, line in _LOCATION.findall(self._tree.dump, 0, self._end):
            if name != "line":
                file = name
            if not file.endswith("metal_stdlib"):
                location = f"{file}:{line}"
        return location
