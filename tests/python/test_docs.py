"""The manual's own examples, run as they stand, among small stand-ins for the files and objects that they name.

A page's blocks run from top to bottom in one folder. What a command of a `console` block prints must match the page,
where a line of `...` stands for any lines. It may end in an error only if the page shows one, with its "hint:".
A block that follows a comment `<!-- Not rerun: WHY -->` is left alone.

To write the present outputs into the pages:

    TENSORKEEP_UPDATE_DOCS=1 pytest tests/python/test_docs.py
"""

import math
import os
import re
import runpy
import shlex
import shutil
import subprocess
from glob import glob
from pathlib import Path

import docs_world
import pytest
from support import COMMAND, ROOT, cli

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- Not rerun.*?-->\n)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
#: Public models, a bucket, several ranks, or a trainer that goes on writing. Other tests have those.
NEEDS_MORE = re.compile(r"transcribe |generate |synthesize |://|fully_shard|tensorkeep watch")
#: A date, a writer's token, and the alignment of a table.
VARIES = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d|-[0-9a-f]{8}-|[ \t]+")
FLOAT = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?)")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return [text for _, marked, text in BLOCK.findall(page.read_text()) if marked == language]


def is_same_line(shown, printed):
    """Floats may differ by 1%, as they do between processors and between versions of a framework."""
    a, b = (FLOAT.split(VARIES.sub(" ", line.strip())) for line in (shown, printed))
    floats = zip(a[1::2], b[1::2], strict=True)
    return a[::2] == b[::2] and all(math.isclose(float(x), float(y), rel_tol=0.01) for x, y in floats)


def matches(shown, printed):
    if shown[:1] == ["..."]:
        return any(matches(shown[1:], printed[start:]) for start in range(len(printed) + 1))
    if not shown or not printed:
        return shown == printed
    return is_same_line(shown[0], printed[0]) and matches(shown[1:], printed[1:])


def abridged(printed, shown):
    """With as many lines before the first `...` and after the last as the page has."""
    if "..." not in shown:
        return printed
    head, tail = shown.index("..."), shown[::-1].index("...")
    return printed if head + tail >= len(printed) else [*printed[:head], "...", *printed[len(printed) - tail :]]


def run_session(block):
    """The block, with the present output wherever the one shown does not match."""
    environment = os.environ | {"PATH": f"{Path(COMMAND).parent}:{os.environ['PATH']}"}
    lines = []
    for command, *shown in (part.splitlines() for part in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]):
        done = subprocess.run(
            ["bash", "-c", f"exec 2>&1; {command}"], capture_output=True, env=environment, timeout=120
        )
        printed = [line.rstrip() for line in done.stdout.decode().splitlines()]
        assert done.returncode < 2 or "hint:" in "".join(shown), f"{command}: {printed}"
        lines += [f"$ {command}", *(shown if matches(shown, printed) else abridged(printed, shown))]
    return "".join(line + "\n" for line in lines)


def run_commands(block, only_check=False):
    for line in re.findall(r"^(?:\$ )?(tensorkeep .*)", block, re.MULTILINE):
        _, command, *arguments = shlex.split(line, comments=True)
        known = set(re.findall(r"--[\w-]+", cli(command, "--help").stdout))
        assert {word for word in arguments if word.startswith("--")} <= known
        if not only_check and not NEEDS_MORE.search(line):
            arguments = [path for word in arguments for path in (sorted(glob(word)) if word[-2:] == "/*" else [word])]
            cli(command, *arguments, status=int(command == "diff"))


def run_block(found):
    not_rerun, language, block = found.groups("")
    if not_rerun or language == "sh":
        run_commands(block, only_check=bool(not_rerun))
    elif language == "console":
        return f"```console\n{run_session(block)}```"
    elif language == "python" and not NEEDS_MORE.search(block):
        exec(block.replace('timeout="1h"', "timeout=0.1"), docs_world.names_for(block, f"run{found.start()}"))
    return found[0]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    docs_world.lay_out(folder)
    return folder


@each_page
@pytest.mark.filterwarnings("ignore")
def test_the_examples_run_and_print_what_is_shown(page, world):
    shutil.copytree(world, ".", symlinks=True, dirs_exist_ok=True)
    shown = page.read_text()
    present = BLOCK.sub(run_block, shown)
    if os.environ.get("TENSORKEEP_UPDATE_DOCS"):
        page.write_text(present)
    else:
        assert present == shown, "TENSORKEEP_UPDATE_DOCS=1 writes the present outputs into the page"


def test_shown_output_may_differ_only_in_what_varies():
    printed = ["a note", "10  2027-01-03 01:37:25  0.50001  step-10-7b822d21-1", "done"]
    assert matches(["...", "10 2026-12-31 22:36:31 0.5 step-10-0a1b2c3d-1", "..."], printed)
    assert not matches(["...", "10 2026-12-31 22:36:31 0.6 step-10-0a1b2c3d-1", "..."], printed)
    assert not matches(["...", "11 2026-12-31 22:36:31 0.5 step-10-0a1b2c3d-1", "..."], printed)
    assert not matches(["a note", "done"], printed)


def test_the_python_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/python_reference.py"))
    assert script["PAGE"].read_text() == script["render"](), "run: python docs/python_reference.py"


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_installed_library_builds_the_cpp_examples():
    build = Path(COMMAND).resolve().parents[1]
    subprocess.run(["cmake", "--install", build, "--prefix", "prefix"], check=True)
    shutil.copytree(ROOT / "examples", "examples")
    with Path("examples/cpp/CMakeLists.txt").open("a") as project:
        for number, source in enumerate(blocks(ROOT / "docs/cpp.md", "cpp")):
            Path(f"examples/cpp/doc{number}.cpp").write_text(source)
            project.write(f"add_executable(doc{number} doc{number}.cpp)\n")
            project.write(f"target_link_libraries(doc{number} PRIVATE tensorkeep::search)\n")
    subprocess.run(["cmake", "-S", "examples/cpp", "-B", "b", f"-DCMAKE_PREFIX_PATH={Path.cwd()}/prefix"], check=True)
    subprocess.run(["cmake", "--build", "b"], check=True)
    for command in (["b/best_model", "examples/run", "best.safetensors"], ["b/doc0"], ["b/doc1"]):
        subprocess.run(command, check=True)
    cli("verify", "best.safetensors")
    assert "step-000000010" in cli("latest", "runs/cpp").stdout
