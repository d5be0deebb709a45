"""Sphinx configuration for `make docs`. The README is the root page."""

import re
from typing import Any

from sphinx.application import Sphinx

import lowdim

project, release = "lowdim", lowdim.__version__
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
exclude_patterns = [".*", "build", "src", "tests"]  # Not traversed.
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.katex"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
smartquotes_action = "D"  # Only dashes, since quotation marks in docstrings are Python's.

default_role = "code"
autodoc_default_options = {"members": True, "inherited-members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_google_docstring = napoleon_use_param = napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]
toc_object_entries_show_parents = "hide"

html_theme, html_title = "furo", f"lowdim {release}"
html_show_copyright = html_copy_source = False
html_static_path = ["static"]
# As MathML, formulas need none of KaTeX's styles and fonts, so the site makes no external requests.
# The macros fix its spacing.
katex_options = r"""
output: "mathml",
macros: {
  "\\lVert": "\\Vert",
  "\\rVert": "\\Vert",
  "\\log": "{\\kern0.16em\\text{log}\\kern0.16em}",
  "\\ln": "{\\kern0.16em\\text{ln}\\kern0.16em}",
},
"""
katex_css_path = "site.css"

_PAGE_ROW_PATTERN = re.compile(r"^\|([^|]*)\| \[(.+?)\]\((\S+)\.md\) \|", re.MULTILINE)


def _add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """Build the sidebar from the README's table of pages, whose first column is the section."""
    if page != root_doc:
        return
    toctrees: list[str] = []
    for section, title, path in _PAGE_ROW_PATTERN.findall(source[0]):
        if caption := section.strip(" *"):
            toctrees.append(f"```{{toctree}}\n:hidden:\n:caption: {caption}\n\n")
        toctrees[-1] += f"{title} <{path}>\n"
    source[0] += "".join(f"\n{toctree}```\n" for toctree in toctrees)


def _skip_scikit_learn(app: Sphinx, what: str, name: str, member: Any, *_: Any) -> bool | None:
    """Omit the methods that every scikit-learn estimator has."""
    return str(getattr(member, "__module__", "")).startswith("sklearn") or None


def setup(app: Sphinx) -> None:
    app.connect("source-read", _add_navigation)
    app.connect("autodoc-skip-member", _skip_scikit_learn)
