"""`help()` documents each object of docs/python-reference.md as completely as the site does."""

import ast
import inspect
import pkgutil
import pydoc
import re
from annotationlib import Format
from functools import cached_property
from pathlib import Path

import pytest

import airsum
from hil.settings import Settings

REFERENCE_PAGE = Path(__file__).parents[1] / "docs/python-reference.md"
LISTED_NAMES = re.findall(r"^::: (\S+)", REFERENCE_PAGE.read_text(encoding="utf-8"), re.MULTILINE)
PROJECT_PACKAGES = ("airsum", "hil", "sim_backend")
INTERNALLY_CONSTRUCTED_CLASSES = (airsum.Air, airsum.Device, airsum.Result, airsum.SweepResult)


def render_help(target):
    return pydoc.render_doc(target, renderer=pydoc.plaintext)


def list_parameter_names(function):
    names = inspect.signature(function, annotation_format=Format.STRING).parameters
    return [name for name in names if name not in ("self", "cls") and not name.startswith("_")]


def list_attribute_names(target):
    """Return the public names that the body of a module or class assigns, or that a class assigns to `self`."""
    tree = ast.parse(inspect.getsource(target))
    body = tree.body if inspect.ismodule(target) else tree.body[0].body
    assignments = [node for node in body if isinstance(node, ast.Assign | ast.AnnAssign)]
    nodes = [node for assignment in assignments for node in ast.walk(assignment)]
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for constructor in (node for node in body if getattr(node, "name", None) == "__init__"):
        names |= {
            node.attr
            for node in ast.walk(constructor)
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
        }
    return sorted(name for name in names if not name.startswith("_"))


def find_missing_attributes(target):
    """An attribute needs an entry in the first `Attributes` section, which ends at a blank line."""
    section = re.search(r"Attributes:\n(.*?)\n[ |]*\n", render_help(target), re.DOTALL)
    documented_names = re.findall(r"^[ |]+(\w+): \S", section[1], re.MULTILINE) if section else []
    return [f"{target.__name__}.{name}" for name in list_attribute_names(target) if name not in documented_names]


def find_missing_parameters(function, docstring):
    """A parameter needs an entry under `Args` or a mention in backticks. The signature alone does not count."""
    names = list_parameter_names(function)
    return [f"{function.__qualname__}({name})" for name in names if not re.search(rf"`{name}\b|\b{name}: ", docstring)]


def find_function_omissions(function):
    if not (docstring := inspect.getdoc(function)):
        return [function.__qualname__]
    omissions = find_missing_parameters(function, docstring)
    returns_value = inspect.signature(function, annotation_format=Format.STRING).return_annotation != "None"
    if returns_value and not re.search("return|yield", docstring, re.IGNORECASE):
        omissions.append(f"the result of {function.__qualname__}")
    return omissions


def find_class_omissions(cls):
    omissions = find_missing_attributes(cls) if cls.__doc__ else [cls.__name__]
    if cls not in INTERNALLY_CONSTRUCTED_CLASSES:
        for name in vars(cls).keys() & {"__init__", "__new__"}:
            constructor = getattr(cls, name)
            if constructor.__module__ == cls.__module__:
                omissions += find_missing_parameters(constructor, f"{cls.__doc__} {constructor.__doc__}")
    attribute_names = list_attribute_names(cls)
    for name, member in inspect.getmembers_static(cls):
        is_validation_hook = issubclass(cls, Settings) and name not in vars(cls)
        if name.startswith("_") or name in attribute_names or is_validation_hook:
            continue
        if isinstance(member, property | cached_property):
            omissions += [] if inspect.getdoc(member) else [f"{cls.__name__}.{name}"]
        elif inspect.isroutine(member) and getattr(member, "__module__", "").startswith(PROJECT_PACKAGES):
            omissions += find_function_omissions(getattr(cls, name))
    return omissions


def find_omissions(target):
    """Return the parameters, results and public attributes of `target` that `help(target)` does not describe."""
    if inspect.isclass(target):
        return find_class_omissions(target)
    if not inspect.ismodule(target):
        return find_function_omissions(target)
    members = [
        member
        for name, member in vars(target).items()
        if not name.startswith("_") and getattr(member, "__module__", None) == target.__name__
    ]
    return find_missing_attributes(target) + [omission for member in members for omission in find_omissions(member)]


@pytest.mark.parametrize("name", LISTED_NAMES)
def test_help_describes_every_parameter_result_and_attribute(name):
    assert find_omissions(pkgutil.resolve_name(name)) == []


def test_an_attribute_docstring_or_a_bare_signature_is_an_omission(tmp_path, monkeypatch):
    source = (
        "class Filter:\n"
        '    """A filter."""\n'
        "    tap_count: int = 3\n"
        '    """The number of taps."""\n'
        "    def apply(self, samples) -> list:\n"
        '        """Convolve."""\n'
    )
    (tmp_path / "hil_example.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    actual = find_omissions(pkgutil.resolve_name("hil_example.Filter"))
    assert actual == ["Filter.tap_count", "Filter.apply(samples)", "the result of Filter.apply"]


def test_the_page_lists_every_export_of_the_package():
    listed_objects = [pkgutil.resolve_name(name) for name in LISTED_NAMES]
    assert [name for name in airsum.__all__ if getattr(airsum, name) not in listed_objects] == []


def test_help_on_the_package_shows_the_signature_of_every_exported_function():
    text = " ".join(render_help(airsum).split())
    for name in airsum.__all__:
        if inspect.isfunction(function := getattr(airsum, name)):
            assert re.search(rf"\b{name}\( ?{list_parameter_names(function)[0]}: ", text), name
        else:
            assert f"class {name}(" in text
