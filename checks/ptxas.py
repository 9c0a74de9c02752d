"""Reads a build's output, made with ``-Xptxas=-v``, and fails if a GEMM kernel is hampered.

A spill, or wgmmas that wait for each other, cost much speed and change no result, so no test sees
them.
"""

import re
import sys

KERNEL = re.compile(r"Function properties for (\w*gemm_kernel\w*)\n\s*(.* spill loads)")
SERIALISED = re.compile(r".*(wgmma\S* instructions are serialized|setmaxnreg.* ignored).*")


def faults(output: str) -> list[str]:
    kernels = KERNEL.findall(output)
    found = [f"{name}: {memory}" for name, memory in kernels if re.search("[1-9]", memory)]
    found += [match[0] for match in SERIALISED.finditer(output)]
    return found if kernels else ["ptxas reported on no GEMM kernel"]


def main() -> None:
    lines = []
    for line in sys.stdin:
        lines.append(line)
        if not re.match(r"ptxas info|\s+\d+ bytes stack frame", line):
            print(line, end="", flush=True)
    if found := faults("".join(lines)):
        sys.exit("\n".join(found))
    print("No GEMM kernel spills, and none has serialised wgmmas.")


if __name__ == "__main__":
    main()
