"""The manual's own examples. Those that work on examples/run, or import what they use, can be run as they stand."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from support import COMMAND, ROOT, cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@each_page
def test_examples_run_and_the_other_commands_have_their_options(page):
    shutil.copytree(ROOT / "examples/run", "examples/run")
    for block in blocks(page, "sh"):
        for line in (line for line in block.splitlines() if line.startswith("tensorkeep ")):
            _, command, *arguments = shlex.split(line, comments=True)
            assert {word for word in arguments if word.startswith("--")} <= set(
                re.findall(r"--[\w-]+", cli(command, "--help").stdout)
            )
            if Path(arguments[0]).exists() and command not in ("diff", "watch"):
                cli(command, *arguments)
    for block in blocks(page, "python"):
        if "import tensorkeep" in block and "loader" not in block:
            exec(block, {})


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
