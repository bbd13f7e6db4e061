"""Write docs/reference.md from the docstrings: ``python docs/make_reference.py``."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

PAGE = Path(__file__).with_name("reference.md")
#: Each module, and the page of the manual that explains it.
MODULES = {
    "fastphys": "simulation.md",
    "fastphys.gravity": "gravity.md",
    "fastphys.mesh": "mesh.md",
    "fastphys.hydro": "hydro.md",
    "fastphys.cosmology": "cosmology.md",
    "fastphys.imaging": "imaging.md",
    "fastphys.nn": "nn.md",
    "fastphys.torch": "nn.md",
    "fastphys.plot": "cosmology.md",
}
HEAD = """\
# API reference

`python docs/make_reference.py` writes this page from the docstrings. The
[conventions](conventions.md) hold for everything on it."""
_WIDTH = 100


def public(module: ModuleType) -> dict[str, Any]:
    found = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def prose(thing: Any) -> str:
    text = inspect.cleandoc(thing.__doc__ or "")
    if text.startswith(f"{getattr(thing, '__name__', '')}("):  # a dataclass made it up
        return ""
    return text.replace("``", "`")


def call(name: str, function: Callable[..., Any]) -> str:
    """A signature without its annotations, as a block of code."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    lines = [f"{name}("]
    for piece in re.split(r"(?<=,) (?=[*a-zA-Z])", str(inspect.Signature(parameters))[1:]):
        if len(lines[-1] + piece) >= _WIDTH:
            lines.append("   ")
        lines[-1] += piece if lines[-1].endswith("(") else f" {piece}"
    return "\n".join(["```text", *lines, "```"])


def attributes(owner: type) -> dict[str, str]:
    """Fields, with their ``#:`` comments, and properties."""
    source = inspect.getsource(owner)
    fields = dict(re.findall(r"^    ([a-z]\w*): [^#\n]*(?:#: (.*))?$", source, re.MULTILINE))
    properties = {
        name: " ".join(prose(value).split())
        for name, value in vars(owner).items()
        if isinstance(value, property) and name[0] != "_"
    }
    return (fields if dataclasses.is_dataclass(owner) else {}) | properties


def class_entry(name: str, kind: type, listed: list[Any]) -> Iterator[str]:
    """Members of a base that has no entry of its own are shown here."""
    lineage = [base for base in kind.__mro__ if base.__module__.startswith("fastphys")]
    parent = next((base for base in lineage[1:] if base in listed), None)
    owners = lineage[: lineage.index(parent)] if parent else lineage
    is_base = any(kind in getattr(other, "__mro__", ())[1:] for other in listed)
    if not is_base and any("__init__" in vars(owner) for owner in owners):
        yield call(name, kind)
    yield prose(kind)
    if parent:
        yield f"It has all that [`{parent.__name__}`](#{anchor(name, parent)}) has."

    known = {key: text for owner in owners[::-1] for key, text in attributes(owner).items()}
    if bare := [f"`{key}`" for key, text in known.items() if not text]:
        yield f"Attributes: {', '.join(bare)}."
    yield "\n".join(f"- `{key}`: {text}" for key, text in known.items() if text)
    for key in dict.fromkeys(key for owner in owners for key in vars(owner) if key[0] != "_"):
        if inspect.isroutine(method := getattr(kind, key)):
            yield f"#### `{kind.__name__}.{key}`"
            yield call(key, method)
            yield prose(method)


def anchor(sibling: str, kind: type) -> str:
    return (sibling.rpartition(".")[0] + kind.__name__).replace(".", "").lower()


def blocks() -> Iterator[str]:
    yield HEAD
    yield " · ".join(f"[`{name}`](#{name.replace('.', '')})" for name in MODULES)
    for module_name, manual in MODULES.items():
        module = importlib.import_module(module_name)
        yield f"## `{module_name}`"
        yield f"{prose(module).splitlines()[0]} See the [manual]({manual})."
        members = public(module)
        for key, value in members.items():
            name = f"{module_name}.{key}"
            yield f"### `{name}`"
            if inspect.isclass(value):
                yield from class_entry(name, value, list(members.values()))
            else:
                yield from (call(name, value), prose(value))


def page() -> str:
    return "\n\n".join(filter(None, blocks())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
