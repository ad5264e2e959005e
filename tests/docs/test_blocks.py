"""Runs each page's code blocks in order, in one folder. See pages.py for the marks."""

import re
import subprocess
import sys

import pytest
from pages import PAGES, blocks_of

# A fragment may leave out its checks, so any failure of the library is looked for afterwards.
C_PROGRAM = """#include <stdio.h>
#include <tegula/tegula.h>
int main(void) {{
{}
if (*tg_last_error()) return fprintf(stderr, "%s\\n", tg_last_error()), 1;
}}
"""


def code_of(block):
    return block.marks.get("given", "") + "\n" + block.text


def assert_shows(shown, printed, place):
    """The lines come in that order. "..." stands for any lines, and a number for any number."""

    def outline(text):
        lines = (re.sub(r"(?<!\w)\d[\d.]*(?!\w)", "0", line).split() for line in text.splitlines())
        return [line for line in lines if line not in ([], ["..."])]

    rest = iter(outline(printed))
    for line in outline(shown):
        assert line in rest, f"{place} shows '{' '.join(line)}', but the command printed:\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_blocks_run(page, folder, environment):
    def run(place, command, status=0):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, cwd=folder, env=environment, text=True, timeout=600, **streams)
        assert done.returncode == status, f"{place}:\n{done.stdout}"
        return done.stdout

    def shell(block, script):
        return run(block.place, ["bash", "-euo", "pipefail", "-c", script], int(block.marks.get("exits", 0)))

    # A page's Python is one program, since importing PyTorch takes longer than running it.
    python = []
    for block in blocks_of(page):
        if "not run" in block.marks:
            continue
        if "file" in block.marks:
            (folder / block.marks["file"]).write_text(block.text)
        elif block.language == "sh":
            shell(block, code_of(block))
        elif block.language == "console":
            command, shown = block.text.split("\n", 1)
            assert_shows(shown, shell(block, command.removeprefix("$ ")), block.place)
        elif block.language == "python":
            python.append(f"exec(compile({code_of(block)!r}, {block.place!r}, 'exec'))")
        elif block.language == "c":
            code = code_of(block)
            (folder / "block.c").write_text(code if "int main(" in code else C_PROGRAM.format(code))
            shell(
                block,
                "cc -std=c11 -Wall -Werror block.c $(pkg-config --cflags --libs tegula) -o block; ./block",
            )
        else:
            assert block.language in ("", "json", "cmake"), f"{block.place} is in a language that is not run"
            assert not block.text.startswith(("$ ", "tegula ")), (
                f"{block.place} is a command; mark it sh or console"
            )
    if python:
        run(page.name, [sys.executable, "-c", "\n".join(python)])
