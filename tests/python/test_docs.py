"""The manual's own examples, run as they stand, among small stand-ins for the files and objects that they name."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import docs_world
import pytest
from support import COMMAND, ROOT, cli

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
#: Public models, a bucket, several ranks, or a trainer that goes on writing. Other tests have those.
NEEDS_MORE = re.compile(r"transcribe |generate |synthesize |://|fully_shard|tensorkeep watch")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    docs_world.lay_out(folder)
    return folder


@each_page
def test_the_commands_run(page, world):
    shutil.copytree(world, ".", dirs_exist_ok=True)
    for line in (line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("tensorkeep ")):
        _, command, *arguments = shlex.split(line, comments=True)
        known = set(re.findall(r"--[\w-]+", cli(command, "--help").stdout))
        assert {word for word in arguments if word.startswith("--")} <= known
        if not NEEDS_MORE.search(line):
            cli(command, *arguments, status=int(command == "diff"))


@each_page
@pytest.mark.filterwarnings("ignore")
def test_the_python_runs(page, world):
    for name in ("examples", "llama", "runs/lora"):
        shutil.copytree(world / name, name)
    for number, block in enumerate(blocks(page, "python")):
        if not NEEDS_MORE.search(block):
            exec(
                block.replace('timeout="1h"', "timeout=0.1").replace("=20", "=2"),
                docs_world.names_for(block, f"run{number}"),
            )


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
