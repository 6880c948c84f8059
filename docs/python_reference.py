"""Writes docs/python.md from the package's signatures and docstrings. It parses the sources, and imports nothing.

Usage: python docs/python_reference.py
"""

import ast
import functools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).resolve().with_name("python.md")
PACKAGE = PAGE.parents[1] / "python/tensorkeep"
#: From a heading to its names. Each public name must stand under one.
SECTIONS = {
    "Reading checkpoints": "open load Checkpoint Tensor Opaque OpaqueClass",
    "Averaging, merging and converting": "average merge convert follow_average save Written Ingredient Tally",
    "Inspecting": "ls info show verify diff Report",
    "Runs and training loops": "Run Entry Sweep Checkpointer Schedule restore Progress MemoryWatch",
    "Freezing and running models": "freeze Frozen load_model forward Model Port",
    "Speech recognition": "Transcriber Decoder Hypothesis Word Vocabulary LanguageModel error_rates merge_scores",
    "Generation": "Generator Synthesizer Speech griffin_lim",
    "Errors and warnings": "Error DamagedError MismatchError NotFoundError ReplacedError StorageError "
    "TensorkeepWarning",
}
SUBMODULES = ["transformers", "lightning", "keras", "tensorflow"]
INTRODUCTION = """\
<!-- Written by docs/python_reference.py. Change the docstrings, and run that script. -->

# Python reference

This page lists every public name of the package, after `import tensorkeep as tk`. For worked examples, start with
[averaging](averaging.md) or [saving a training](training.md). A `PathLike` is a string, a `Path` or a URL, and a
`Duration` is a number of seconds, a `timedelta`, or text such as `"30m"`.
"""

Definition = ast.FunctionDef | ast.ClassDef


@functools.cache
def statements(module: str) -> list[ast.stmt]:
    return ast.parse((PACKAGE / f"{module}.py").read_text()).body


def public_names(module: str) -> list[str]:
    (names,) = (node.value for node in statements(module) if ast.unparse(node).startswith("__all__ ="))
    return [name for name in ast.literal_eval(names) if name != "__version__"]


def find(module: str, name: str) -> Definition:
    """The last definition, which follows any overloads, in the module or wherever that imports the name from."""
    for node in reversed(statements(module)):
        if isinstance(node, Definition) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and node.level and name in [alias.name for alias in node.names]:
            return find(str(node.module), name)
    raise LookupError(f"{module} does not define {name}")


def code(text: str, language: str = "py") -> str:
    """Not marked "python", since the tests run those blocks."""
    return f"```{language}\n{text}\n```"


def signature(name: str, function: ast.FunctionDef) -> str:
    arguments = re.sub(r"^self(, )?", "", ast.unparse(function.args))
    returns = f" -> {ast.unparse(function.returns)}" if function.returns and function.name != "__init__" else ""
    is_property = "property" in map(ast.unparse, function.decorator_list)
    text = name + returns if is_property else f"{name}({arguments}){returns}"
    text = re.sub(r"'(Unpack\[\w+\])'", r"\1", text).replace("'", '"').replace("=", " = ")
    # Lines may break only between parameters.
    text = re.sub(r", (?=\*|\w+:)", ",\n", text).replace(" ", "\N{NO-BREAK SPACE}")
    return textwrap.fill(text, 110, subsequent_indent="    ").replace("\N{NO-BREAK SPACE}", " ")


def docstring(node: Definition) -> Iterator[str]:
    """Google's style, as Markdown."""
    for paragraph in re.split(r"\n\n(?=\S)", ast.get_docstring(node) or ""):
        title, _, body = paragraph.partition(":\n    ")
        body = textwrap.dedent("    " + body)
        if title == "Example":
            yield code(body, "pycon")
        elif title in ("Args", "Attributes", "Raises", "Warns"):
            items = (" ".join(item.split()).split(": ", 1) for item in re.split(r"\n(?=\S)", body))
            yield f"{title.replace('Args', 'Arguments')}:"
            yield "\n".join(f"- `{names.replace(', ', '`, `')}`: {text}" for names, text in items)
        elif paragraph:
            yield " ".join(paragraph.split())


def describe_class(name: str, node: ast.ClassDef) -> Iterator[str]:
    methods = {one.name: one for one in node.body if isinstance(one, ast.FunctionDef)}
    # A constructor that takes the library's own objects is not for users.
    if "__init__" in methods and "_core." not in ast.unparse(methods["__init__"].args):
        yield code(signature(name, methods["__init__"]))
    else:
        bases = [ast.unparse(base) for base in node.bases if "TypedDict" not in ast.unparse(base)]
        fields = [ast.unparse(one).replace("'", '"') for one in node.body if isinstance(one, ast.AnnAssign)]
        head = f"class {name}({', '.join(bases)})" if bases else f"class {name}"
        yield code("\n    ".join([head, *(field for field in fields if not field.startswith("_"))]))
    yield from docstring(node)
    for method in methods.values():
        # Without a docstring, a method of a derived class is a hook that only its framework calls.
        is_hook = node.bases and not ast.get_docstring(method)
        is_setter = any(ast.unparse(one).endswith(".setter") for one in method.decorator_list)
        if (method.name == "__call__" or not method.name.startswith("_")) and not is_hook and not is_setter:
            yield f"#### `{name}.{method.name}`"
            yield code(signature(method.name, method))
            yield from docstring(method)


def describe(name: str, node: Definition) -> Iterator[str]:
    yield f"### `{name}`"
    if isinstance(node, ast.ClassDef):
        yield from describe_class(name, node)
    else:
        yield code(signature(name, node))
        yield from docstring(node)


def sections() -> dict[str, dict[str, Definition]]:
    if odd := set(" ".join(SECTIONS.values()).split()) ^ set(public_names("__init__")):
        raise LookupError(f"SECTIONS and the package's __all__ differ in {sorted(odd)}")
    found = {
        title: {f"tk.{name}": find("__init__", name) for name in names.split()} for title, names in SECTIONS.items()
    }
    for module in SUBMODULES:
        found[f"tk.{module}"] = {f"tk.{module}.{name}": find(module, name) for name in public_names(module)}
    found["Shared keyword arguments"] = {
        node.name: node for node in statements("_options") if isinstance(node, ast.ClassDef)
    }
    return found


def render() -> str:
    index, blocks = ["| Section | Names |", "|---|---|"], []
    for title, definitions in sections().items():
        anchor = re.sub(r"[^\w ]", "", title.lower()).replace(" ", "-")
        index.append(f"| [{title}](#{anchor}) | {', '.join(f'`{node.name}`' for node in definitions.values())} |")
        blocks.append(f"## {title}")
        blocks += (block for name, node in definitions.items() for block in describe(name, node))
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(index), *blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
