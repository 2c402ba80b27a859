"""A Sphinx extension that appends the docstrings of all public names to `docs/api.md`."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType

import gymnasium
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.ext import napoleon

import mar_gym

_NAPOLEON_CONFIG = napoleon.Config(napoleon_use_ivar=True)


def setup(app: Sphinx) -> None:
    """Register the event handlers with `app`."""
    app.connect("source-read", append_reference)
    app.connect("autodoc-process-docstring", convert_docstring)
    app.connect("autodoc-skip-member", skip_field)
    app.connect("object-description-transform", remove_validator_annotations)


def append_reference(app: Sphinx, page_name: str, source: list[str]) -> None:
    """Append the reference to `source[0]` if `page_name` is its page."""
    if page_name == "docs/api":
        source[0] += "".join([*iter_package_sections(mar_gym), format_environment_section()])


def convert_docstring(app: Sphinx, kind: str, name: str, value: object, options: object, lines: list[str]) -> None:
    """Convert `lines`, the Google-style docstring of `value`, to reStructuredText. A class adds that of its `__init__`.

    The extension `napoleon` would read the text before a colon in an attribute's docstring as its type.
    """
    if kind == "class" and inspect.isfunction(constructor := vars(value).get("__init__")):
        lines += ["", *inspect.cleandoc(constructor.__doc__ or "").splitlines()]
    lines[:] = [*napoleon.GoogleDocstring(lines, _NAPOLEON_CONFIG).lines(), ""]


def skip_field(app: Sphinx, kind: str, name: str, value: object, *_: object) -> bool | None:
    """Return True if the member `name` is a field of a named tuple, or a field whose default `value` is a function.

    The docstring of the class describes these. For other members, None lets autodoc decide.
    """
    is_default_function = inspect.isfunction(value) and "." not in value.__qualname__
    return is_default_function or str(value.__doc__).startswith("Alias for field number") or None


def remove_validator_annotations(app: Sphinx, domain: str, kind: str, content: addnodes.desc_content) -> None:
    """Remove the type of the attribute that `content` describes if it lists pydantic's validator objects."""
    for annotation in list(content.parent[0].findall(addnodes.desc_annotation)):
        if "Annotated[" in annotation.astext():
            annotation.parent.remove(annotation)


def iter_package_sections(package: ModuleType) -> Iterator[str]:
    """Yield a section for the public names of `package`, and one for each public subpackage.

    `lazy_loader` reads `__all__` from the package's `__init__.pyi`.
    """
    values = {name: getattr(package, name) for name in package.__all__}
    subpackages = {name: value for name, value in values.items() if inspect.ismodule(value)}
    directives = (format_directive(name, value) for name, value in values.items() if name not in subpackages)
    yield format_section(f"`{package.__name__}`", [f".. currentmodule:: {package.__name__}", *directives])
    for subpackage in subpackages.values():
        yield from iter_package_sections(subpackage)


def format_environment_section() -> str:
    """Return the section for the classes that mar-gym registers with Gymnasium."""
    specs = [spec for spec in gymnasium.registry.values() if str(spec.entry_point).startswith("mar_gym.")]
    entry_points = dict.fromkeys(path for spec in specs for path in (spec.entry_point, spec.vector_entry_point) if path)
    return format_section("Environments", (f".. autoclass:: {str(path).replace(':', '.')}" for path in entry_points))


def format_section(title: str, directives: Iterable[str]) -> str:
    """Return a Markdown section with `title` and the reStructuredText `directives`."""
    return "\n\n".join([f"\n## {title}", "```{eval-rst}", *directives, "```\n"])


def format_directive(name: str, value: object) -> str:
    """Return the directive that documents `value`, a class, function or constant, under `name`."""
    if inspect.isclass(value):
        return f".. autoclass:: {name}"
    if callable(value):
        return f".. autofunction:: {name}"
    if isinstance(value, Mapping):
        return f".. data:: {name}\n\n   A mapping with the keys {', '.join(f'`{key}`' for key in value)}."
    return f".. data:: {name}\n   :value: {value!r}"
