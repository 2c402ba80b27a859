"""The Sphinx configuration of `make docs`. The source directory is the root of the repository."""

import sys
from pathlib import Path

import mar_gym

sys.path.insert(0, str(Path(__file__).parent))

project = "mar-gym"
release = mar_gym.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "api_reference", "generated_pages"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "examples/*.md", "examples/*.py", "examples/*.ipynb"]
exclude_patterns = [".*", "build", "runs"]  # Sphinx would otherwise list every file in them.
source_suffix = dict.fromkeys([".md", ".py", ".ipynb"], "markdown")  # `generated_pages` converts the last two.
myst_heading_anchors = 6  # The anchors equal those of code hosts.
smartquotes_action = "D"  # Quotation marks stay straight, since they delimit string values.

default_role = "literal"  # Docstrings quote code in single backticks, as Markdown does.
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path, html_css_files = ["tables.css"], ["tables.css"]
html_copy_source = html_show_copyright = html_show_sphinx = False
