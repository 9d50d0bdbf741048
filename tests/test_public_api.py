"""Every public name is documented in numpydoc format, and supports introspection."""

import doctest
import inspect
import pydoc
import re
import sys
from annotationlib import Format
from functools import cached_property
from pathlib import Path

import pytest

import eigenaxis as ea
import eigenaxis.typing

ROOT = Path(__file__).parents[1]
PUBLIC_OBJECTS = {
    name: value
    for module in (ea, ea.pp, eigenaxis.typing)
    for name in module.__all__
    if inspect.isclass(value := getattr(module, name)) or inspect.isfunction(value)
}
PUBLIC_CLASSES = {name: value for name, value in PUBLIC_OBJECTS.items() if inspect.isclass(value)}
CONSTRUCTIBLE_CLASSES = ["File", "IncrementalPCA", "KernelPCA", "PCA", "TruncatedSVD"]
MAIN_NAMES = ["PCA", "KernelPCA", "IncrementalPCA", "TruncatedSVD"]
MAIN_NAMES += ["analyze", "eof", "fit", "pca", "pcoa"]

# Public properties return these internal classes for display only.
DISPLAY_CLASSES = {"Message", "TableInterpretation", "VarianceTable"}


def get_own_members(cls):
    """Return the public methods and property getters of `cls` that eigenaxis defines."""
    members = {}
    for name, member in inspect.getmembers_static(cls):
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, cached_property):
            member = member.func
        function = inspect.unwrap(member)
        is_own = inspect.isfunction(function) and function.__module__.startswith("eigenaxis")
        if is_own and not name.startswith("_"):
            members[name] = function
    return members


PUBLIC_CALLABLES = {
    **{name: value for name, value in PUBLIC_OBJECTS.items() if inspect.isfunction(value)},
    **{name: PUBLIC_CLASSES[name] for name in CONSTRUCTIBLE_CLASSES},
    **{
        f"{class_name}.{name}": method
        for class_name, cls in PUBLIC_CLASSES.items()
        for name in get_own_members(cls)
        if callable(method := getattr(cls, name))
    },
}


def parse_sections(documented):
    """Return the text of each numpydoc section of an object's docstring, by title."""
    _, *parts = re.split(r"(?m)^([A-Z][\w ]+)\n-{3,}\n", inspect.getdoc(documented) or "")
    return dict(zip(parts[::2], parts[1::2], strict=True))


def parse_entry_names(section):
    """Return the names that the entries of a numpydoc section describe."""
    headings = re.findall(r"(?m)^([^\s:][^:\n]*)", section)
    return {name for heading in headings for name in re.findall(r"\w+", heading)}


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_help_and_signature_resolve(name):
    value = PUBLIC_OBJECTS[name]
    assert value.__doc__ and name in pydoc.render_doc(value)
    inspect.signature(value)


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_docstring_lists_exactly_the_parameters(name):
    value = PUBLIC_CALLABLES[name]
    sections = parse_sections(value)
    entries = sections.get("Parameters", "") + sections.get("Other Parameters", "")
    assert parse_entry_names(entries) == inspect.signature(value).parameters.keys() - {"self"}


@pytest.mark.parametrize("name", sorted(PUBLIC_CALLABLES.keys() - CONSTRUCTIBLE_CLASSES))
def test_result_is_annotated_and_documented(name):
    signature = inspect.signature(PUBLIC_CALLABLES[name])
    assert signature.return_annotation is not signature.empty
    if signature.return_annotation is not None:
        assert parse_sections(PUBLIC_CALLABLES[name]).keys() & {"Returns", "Yields"}


@pytest.mark.parametrize("name", MAIN_NAMES)
def test_main_entry_point_has_examples_and_references(name):
    assert parse_sections(PUBLIC_OBJECTS[name]).keys() >= {"Examples", "References"}


@pytest.mark.parametrize("name", PUBLIC_CLASSES)
def test_every_member_has_a_docstring(name):
    cls = PUBLIC_CLASSES[name]
    attributes = parse_entry_names(parse_sections(cls).get("Attributes", ""))
    undocumented = {key for key in get_own_members(cls) if not inspect.getdoc(getattr(cls, key))}
    assert undocumented <= attributes


def test_returned_classes_have_public_names():
    internal_classes = {
        value.__name__
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("eigenaxis.") and module_name != "eigenaxis._typing"
        for value in vars(module).values()
        if inspect.isclass(value) and value.__module__ == module_name
    } - PUBLIC_CLASSES.keys()
    functions = [value for value in PUBLIC_OBJECTS.values() if inspect.isfunction(value)]
    functions += [f for cls in PUBLIC_CLASSES.values() for f in get_own_members(cls).values()]
    annotations = (
        inspect.signature(function, annotation_format=Format.STRING).return_annotation
        for function in functions
    )
    returned_names = set(re.findall(r"\w+", " ".join(annotations)))
    returned_names.discard("Axes")  # matplotlib's, and not the internal class of that name
    assert returned_names & internal_classes <= DISPLAY_CLASSES


def find_doctests(name):
    """`doctest.testmod` skips a class whose ``__module__`` is not the module that defines it."""
    return doctest.DocTestFinder().find(PUBLIC_OBJECTS[name], module=False)


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for test in find_doctests(name):
        try:
            assert not doctest.DebugRunner().run(test).failed
        except doctest.UnexpectedException as error:
            raise error.exc_info[1] from None  # so that a missing optional package is a skip


def test_every_docstring_example_is_found():
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py")]
    docstrings = {test.docstring for name in PUBLIC_OBJECTS for test in find_doctests(name)}
    assert sum(text.count(">>> ") for text in docstrings) == sum(
        text.count(">>> ") for text in sources
    )


def test_model_shows_only_documented_names():
    model = ea.fit(ea.sample("usarrests"), 2)
    page = (ROOT / "docs" / "library.md").read_text(encoding="utf-8")
    section = page.partition("\n## The model\n")[2].partition("\n## ")[0]
    documented = set(re.findall(r"`(?:Model\.)?(\w+)", section))
    assert {name for name in dir(model) if not name.startswith("_")} <= documented


def test_package_shows_only_public_names():
    assert set(dir(ea)) == {*ea.__all__, "__version__"}
    with pytest.raises(AttributeError, match="no_such_name"):
        _ = ea.no_such_name
