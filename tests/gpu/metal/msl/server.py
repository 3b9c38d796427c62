"""Checks and compiles kernels for the mock, which runs this module as a child process.

One server lasts as long as its parent, because starting Python for each kernel would cost a quarter
as much as compiling it. Requests arrive on standard input and replies leave on standard output.
Each is a line with a word and a number of bytes, followed by those bytes. The word of a request
names a function below, and that of a reply is "ok" or "error".
"""

import subprocess
import sys

from tests.gpu.metal.msl import check, compiler


def build(source: str) -> str:
    """Returns the path of a shared library that holds the kernel."""
    return str(compiler.library(source))


def locate(request: str) -> str:
    """Takes a line of addresses in a kernel, then its source. Returns their files and lines.

    Line tables make a compile a quarter slower, and only a fault needs them. So the kernel is built
    again here with line tables, which do not move its code.
    """
    addresses, _, source = request.partition("\n")
    library = compiler.library(source, "-gline-tables-only", "-gdwarf-4")
    command = ["addr2line", "--basenames", "-e", library]
    places = subprocess.check_output(command, input="\n".join(addresses.split()), text=True)
    return ", from ".join(place.split()[0] for place in places.splitlines())


def main() -> None:
    while header := sys.stdin.buffer.readline():
        name, size = header.decode().split()
        request = sys.stdin.buffer.read(int(size)).decode()
        try:
            status, reply = b"ok", {"build": build, "locate": locate}[name](request).encode()
        except (check.InvalidMSL, OSError) as error:
            status, reply = b"error", str(error).encode()
        sys.stdout.buffer.write(b"%s %d\n%s" % (status, len(reply), reply))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
