"""What the manual names exists: pages, headings, files, flags and C names."""

import re
import subprocess

import pytest
from conftest import BUILD
from pages import PAGES, ROOT, prose_of

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def quoted_in(page):
    return re.findall(r"`([^`]+)`", prose_of(page))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def text_of(*patterns):
    return "\n".join(
        path.read_text() for pattern in patterns for path in ROOT.glob(pattern) if path.is_file()
    )


@pytest.fixture(scope="module")
def flags():
    def help_of(*command):
        return subprocess.run([BUILD / "tegula", *command, "--help"], capture_output=True, text=True).stdout

    commands = re.findall(r"^  ([a-z]+) ", help_of(), re.M)
    tools = text_of("bench/run", "bench/ranks/*", "bench/**/*.py", "scripts/*", "examples/*.*")
    tools += text_of("tests/census/*.py")
    others = " --logdir --map-by --pty --cflags --libs --install --prefix"
    return set(re.findall(r"--[\w-]+", "".join(map(help_of, commands)) + help_of() + tools + others))


@pytest.fixture(scope="module")
def c_names():
    folders = "include", "base", "kernels", "tiles", "scheduler", "comm", "graph", "runtime", "frontend"
    return set(re.findall(r"\w+", text_of(*(f"{folder}/**/*.h" for folder in folders))))


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()
    ] == []


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"


@every_page
def test_files_exist(page):
    folders = tuple(f"{path.name}/" for path in ROOT.iterdir() if not path.name.startswith("build"))
    paths = [text.split()[0] for text in quoted_in(page) if text.startswith(folders)]
    paths += [f"include/{text}" for text in quoted_in(page) if re.fullmatch(r"tegula/\w+\.h", text)]
    assert [path for path in paths if not any(ROOT.glob(re.sub("[A-Z]{3,}", "*", path)))] == []


@every_page
def test_flags_and_c_names_exist(page, flags, c_names):
    quoted = " ".join(quoted_in(page))
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", quoted)) - flags == set()
    assert set(re.findall(r"\b(?:tg|TG)_\w+", quoted)) - c_names == set()
