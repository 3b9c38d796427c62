"""Rejects the source that Apple's compiler would reject, and a little more.

MSL is C++14 with address spaces added and some features removed. Clang checks the C++ and most uses
of address spaces, against the stand-in for Metal's library. The rules in this module find the
remaining faults in clang's syntax tree.
"""

import dataclasses
import functools
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tests.gpu.metal import paths
from tests.gpu.metal.msl.tree import Node, Tree

_LANGUAGE = [
    *("-x", "c++", "-std=c++14", "-fsigned-char", "-fno-exceptions", "-fno-rtti"),
    *("-nostdinc", "-isystem", str(paths.HERE / "msl"), "-fno-color-diagnostics"),
    *("-Xclang", "-cl-single-precision-constant"),
]
_STRICT = [
    *("-target", "nvptx64", "-pedantic-errors", "-Werror=return-type", "-Werror=unknown-pragmas"),
    *("-Wno-ignored-attributes", "-Wno-noderef", "-Wno-duplicate-decl-specifier"),
    "-Wno-keyword-macro",  # -pedantic-errors would make this warning an error.
]

# These come from sections 5.2.1 and 5.2.3.6 of the MSL specification. The kernels' grids are
# one-dimensional, so their positions are scalars.
_SLOTS = {"buffer": 31, "threadgroup": 31}
_POSITIONS = {
    "thread_position_in_grid",
    "thread_position_in_threadgroup",
    "thread_index_in_threadgroup",
    "thread_index_in_simdgroup",
    "threadgroup_position_in_grid",
    "simdgroup_index_in_threadgroup",
    "threads_per_threadgroup",
}

_SPACES = {"1": "device", "3": "threadgroup", "4": "constant"}
_SPACE = re.compile(r"__attribute__\(\(address_space\((\d)\)\)\)")
_ANY_SPACE = re.compile(r"\b(device|threadgroup|thread|address_space|noderef)\b")
_ATTRIBUTE = re.compile(r"\[\[\s*([^\]\n]*?)\s*\]\]")
_MAX_THREADS = "max_total_threads_per_threadgroup"
_BOUNDED_KERNEL = re.compile(rf"\[\[kernel, ({_MAX_THREADS})\((\w+)\)\]\]")
_FUNCTIONS = {"FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXConversionDecl"}
_CASTS = {f"{kind}CastExpr" for kind in ("CStyle", "CXXFunctional", "CXXStatic", "CXXReinterpret")}
_TYPED = {"VarDecl", "ParmVarDecl", "FieldDecl", "TypeAliasDecl", "TypedefDecl"}
_TYPED |= _CASTS | _FUNCTIONS
# Applying the rules to every node would take as long as clang does. So they see only the lines of
# the tree that match one of these patterns, and a new rule may need a new pattern.
_SUSPECTS = [
    *(f"{kind} " for kind in sorted({"VarDecl", *_FUNCTIONS, *_CASTS})),
    "(?:LambdaExpr|CXXDeleteExpr|AnnotateAttr|public|protected|private) ",
    "(?:ParmVar|Field|TypeAlias|Typedef)Decl [^'\n]*'.*(?:[*&]|long long|__int128|_t\\b)",
    "(?:Integer|Floating)Literal .*long (?:long|double)",
    "ImplicitCastExpr .*<(?:AddressSpaceConversion|FloatingCast|IntegralToFloating)>",
    "TemplateArgument .*address_space",
]


class InvalidMSL(Exception):
    """The message lists each fault with its line."""


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    attribute: str  # This is "buffer", "threadgroup" or the name of a position.
    index: int
    space: str  # This is the address space that it points into, or empty if it is not a pointer.


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    parameters: tuple[Parameter, ...]
    max_threads: int = 0  # The kernel may declare a largest group (specification 5.1.3).
    calls: tuple[str, ...] = ()  # The compiler is not forced to inline these functions.


def zig(*arguments: str | Path, stdin: str = "") -> str:
    """Runs one of zig's tools, and returns its output or raises its errors."""
    result = subprocess.run([paths.zig(), *arguments], input=stdin, capture_output=True, text=True)
    if result.returncode:
        raise InvalidMSL(_readable(result.stderr))
    return result.stdout


def clang(*flags: str | Path, source: str) -> str:
    """Runs clang on the source, with the dialect and the library of MSL."""
    return zig("clang", *_LANGUAGE, *flags, "-", stdin=source)


def as_cpp(text: str) -> str:
    """Rewrites MSL's attributes, which clang would drop, as annotations, which it keeps."""
    text = _BOUNDED_KERNEL.sub(r'[[kernel]] __attribute__((annotate("\1", \2)))', text)
    return _ATTRIBUTE.sub(r'__attribute__((annotate("\1")))', text)


def check(text: str) -> Kernel:
    """Returns the signature of the text's one kernel, or raises InvalidMSL."""
    # The tree shows only the type that `auto` was deduced as, so each `auto` gets an annotation.
    source = re.sub(r"\bauto(?= \w+ =)", "auto [[auto]]", text)
    dump = clang(*_STRICT, "-fsyntax-only", "-Xclang", "-ast-dump", source=as_cpp(source))
    start = dump.find("__end_of_library")
    if start < 0:
        raise InvalidMSL("error: the text does not include <metal_stdlib>")

    nodes = Tree(dump).find("|".join(_SUSPECTS), start)
    kernels = [n.parent for n in nodes if n.kind == "AnnotateAttr" and '"kernel"' in n.text]
    if len(kernels) != 1 or kernels[0].parent or kernels[0].kind != "FunctionDecl":
        raise InvalidMSL("error: the text must have one [[kernel]], a plain global function")
    (kernel,) = kernels

    faults = [(node, fault) for node in nodes for fault in _language_faults(node)]
    faults = [(node, fault) for node, fault in faults if not node.is_implicit()]
    faults += _signature_faults(kernel)
    if faults:
        reports = (f"{node.location()}: error: {fault}" for node, fault in faults[:20])
        raise InvalidMSL(_readable("\n".join(dict.fromkeys(reports))))
    parameters = tuple(_parameter(node) for node in kernel.children("ParmVarDecl"))
    calls = (node.name for node in nodes if node is not kernel and _may_stay_a_call(node))
    return Kernel(kernel.name, parameters, _max_threads(kernel), tuple(dict.fromkeys(calls)))


def _may_stay_a_call(node: Node) -> bool:
    return node.kind in _FUNCTIONS and not (node.children("AlwaysInlineAttr") or node.is_implicit())


def _max_threads(kernel: Node) -> int:
    for attribute in kernel.children("AnnotateAttr"):
        if _MAX_THREADS in attribute.text:
            # The constant's first child gives its value.
            return int(attribute.children()[0].children()[0].text.split()[-1])
    return 0


def _readable(message: str) -> str:
    return _SPACE.sub(lambda match: _SPACES[match[1]], message)


def _space(type_: str) -> str:
    """Returns the address space of an object of this type, or of what the type points to."""
    match = re.search(r"\b(device|threadgroup|constant)\b", _readable(type_))
    return match[1] if match else "thread"


def _language_faults(node: Node) -> Iterator[str]:
    if node.kind == "ImplicitCastExpr":
        yield from _conversion_faults(node)
    elif node.kind in _TYPED:
        yield from _type_faults(node)
        if node.kind == "VarDecl":
            yield from _storage_faults(node)
    elif node.kind == "LambdaExpr":
        yield "lambdas need language version 3.2"
    elif node.kind in ("public", "protected", "private"):
        yield "MSL has no derived classes"
    elif node.kind == "CXXDeleteExpr":
        yield "MSL has no delete operator"
    elif node.kind in ("IntegerLiteral", "FloatingLiteral"):
        if re.search("long long|long mock", node.type):
            yield f"MSL has no {node.type}"
    elif node.kind == "AnnotateAttr":
        attribute = node.text.split('"')[1]
        if node.parent.kind != "ParmVarDecl" and attribute not in ("kernel", "auto", _MAX_THREADS):
            yield f"unknown attribute [[{attribute}]]"
    elif node.kind == "TemplateArgument" and _SPACE.search(node.type) and "*" not in node.type:
        yield f"a template argument is deduced as '{node.type}': the address spaces differ"


def _type_faults(node: Node) -> Iterator[str]:
    if re.search("long long|__int128", node.type):
        yield f"MSL has no {node.type}"
    if node.kind == "FieldDecl" and re.search(r"\b(size_t|ptrdiff_t)\b", node.written_type):
        yield f"a struct that holds a {node.written_type} cannot be a kernel's argument"
    if node.kind in _CASTS:
        operand = node.children()[-1].type
        if "*" in operand and "*" in node.type and _space(operand) != _space(node.type):
            yield f"a cast from '{operand}' to '{node.type}' changes the address space"
        elif "<LValueBitCast>" in node.text or (
            "<BitCast>" in node.text and node.kind != "CXXReinterpretCastExpr"
        ):
            yield "reinterpret_cast a pointer instead: the emulator checks only its alignment"

    written = node.written_type
    if node.kind in _FUNCTIONS:
        written = re.sub(r"(?<![\w(])\(.*", "", written)
    if _lacks_a_space(written) and not _is_deduced(node):
        yield f"'{written}' needs an address space"


@functools.cache
def _lacks_a_space(type_: str) -> bool:
    """Whether the type is a pointer or a reference that names no address space."""
    # Template arguments and array bounds are dropped first, since a `*` in them may be a product.
    count = 1
    while count:
        type_, count = re.subn(r"<[^<>]*>|\[[^\[\]]*\]", "", type_)
    pointee = re.match(r"[^*&]*(?=[*&])", type_)
    return bool(pointee) and not _ANY_SPACE.search(pointee[0])


def _is_deduced(node: Node) -> bool:
    """Whether the compiler deduced this type. The template that it came from is checked itself."""
    return "auto" in node.annotations or any(
        "implicit_instantiation" in outer.text for outer in node.lineage()
    )


def _storage_faults(node: Node) -> Iterator[str]:
    local = any(outer.kind in _FUNCTIONS for outer in node.lineage())
    if local and re.search(r"' .*\bstatic\b", node.text):
        yield f"the local variable '{node.name}' is static"
    if not local and _space(node.type) != "constant":
        yield f"'{node.name}' is at program scope, so it must be in the constant address space"


def _conversion_faults(node: Node) -> Iterator[str]:
    if "<AddressSpaceConversion>" in node.text:
        if not _is_copied(node):
            yield f"'{node.children()[0].type}' is used as '{node.type}', in another address space"
    elif "__bf16" in node.type and re.search("<(FloatingCast|IntegralToFloating)>$", node.text):
        yield "only an explicit conversion gives a bfloat"


def _is_copied(operand: Node) -> bool:
    """Whether a struct's implicit copy or assignment takes this operand. Both take any space."""
    user = next(outer for outer in operand.lineage() if outer.kind != "ImplicitCastExpr")
    if user.kind == "CXXOperatorCallExpr":
        return user.text.endswith("'='") and "noexcept" in user.children()[0].type
    # MSL has no `noexcept`, so a member that has it was added by the compiler.
    return user.kind == "CXXConstructExpr" and "noexcept" in user.text


def _parameter(node: Node) -> Parameter:
    written = " ".join(node.annotations)
    slot = re.fullmatch(r"(buffer|threadgroup)\((\d+)\)", written)
    attribute, index = (slot[1], int(slot[2])) if slot else (written, 0)
    space = _space(node.type) if re.search("[*&]", node.type) else ""
    return Parameter(node.name, attribute, index, space)


def _signature_faults(kernel: Node) -> Iterator[tuple[Node, str]]:
    if not kernel.type.startswith("void ("):
        yield kernel, "a kernel returns void"
    if _max_threads(kernel) > 1024:
        yield kernel, "no GPU of Apple's has groups of more than 1024 threads"
    seen = set()
    for node in kernel.children("ParmVarDecl"):
        parameter = _parameter(node)
        attribute, index = parameter.attribute, parameter.index
        if attribute in _POSITIONS:
            if node.type.removeprefix("const ") not in ("unsigned int", "unsigned short"):
                yield node, f"[[{attribute}]] takes uint or ushort"
        elif attribute in _SLOTS:
            spaces = ("device", "constant") if attribute == "buffer" else ("threadgroup",)
            if parameter.space not in spaces:
                yield node, f"[[{attribute}]] takes a pointer to {' or '.join(spaces)} memory"
            if index >= _SLOTS[attribute]:
                yield node, f"[[{attribute}({index})]] is beyond the last index"
        else:
            yield node, f"unknown attribute [[{attribute}]] on '{parameter.name}'"
        if (attribute, index) in seen:
            yield node, f"'{parameter.name}' repeats another parameter's attribute"
        seen.add((attribute, index))
