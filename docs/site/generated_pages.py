"""A Sphinx extension that adds navigation and the examples to the plain Markdown of the manual."""

import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from sphinx.application import Sphinx

_LINK_TARGET = re.compile(r"(?<=\]\()[^)#:]+(?=\))")


def setup(app: Sphinx) -> None:
    """Register the event handlers with `app`."""
    app.connect("source-read", convert_source)
    app.connect("build-finished", write_index_page)


def convert_source(app: Sphinx, page_name: str, source: list[str]) -> None:
    """Replace `source[0]`, the content of the file of `page_name`, with the Markdown that `app` renders."""
    path, text = Path(app.env.doc2path(page_name)), source[0]
    if path.suffix == ".py":
        source[0] = f"# {path.name}\n\n{format_fence('python', text)}"
        return
    if path.suffix == ".ipynb":
        text = format_notebook(text)
    # A code host shows a directory's README.md for a link to that directory.
    text = _LINK_TARGET.sub(lambda link: link[0] + ("/README.md" if (path.parent / link[0]).is_dir() else ""), text)
    if page_name == app.config.root_doc:
        text += format_navigation(text, app.env.found_docs)
    elif page_name == "examples/README":
        scripts = sorted(script.stem for script in path.parent.glob("*.py"))
        text += format_fence("{toctree}", "\n".join(scripts))
    source[0] = text


def write_index_page(app: Sphinx, error: Exception | None) -> None:
    """Copy the root page of `app` to `index.html`, unless the build raised `error`."""
    if error is None:
        shutil.copyfile(app.outdir / f"{app.config.root_doc}.html", app.outdir / "index.html")


def format_fence(language: str, content: str) -> str:
    """Return `content` as a fenced block in `language`, which may be a MyST directive."""
    return f"\n````{language}\n{content.rstrip()}\n````\n"


def format_notebook(document: str) -> str:
    """Return the cells of the notebook with the JSON text `document` as Markdown."""
    cells = ((cell["cell_type"], "".join(cell["source"])) for cell in json.loads(document)["cells"])
    return "\n\n".join(format_fence("python", text) if kind == "code" else text for kind, text in cells) + "\n"


def format_navigation(readme: str, page_names: Iterable[str]) -> str:
    """Return the sidebar: the tutorial, the pages in the table of `readme`, and the others in `page_names`."""
    listed_pages = re.findall(r"\]\((docs/[\w-]+)\.md\)", readme.partition("\n## Manual\n")[2])
    manual_pages = dict.fromkeys([*listed_pages, *sorted(name for name in page_names if name.startswith("docs/"))])
    entries = ["examples/tutorial", *manual_pages, "examples/README", "CHANGELOG"]
    return format_fence("{toctree}", "\n".join([":hidden:", "", *entries]))
