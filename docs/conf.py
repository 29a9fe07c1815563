"""Sphinx settings, and the pages that are made from the package and its examples."""

import ast
from pathlib import Path

from sphinx.application import Sphinx

import jaxstat

DOCS_DIRECTORY = Path(__file__).parent

project = "jaxstat"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = "jaxstat"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "code"
# An "Attributes" section would otherwise duplicate the entries of properties and fields.
napoleon_use_ivar = True
autodoc_typehints = "none"
autodoc_member_order = "bysource"


def _write_page(name: str, text: str) -> None:
    path = DOCS_DIRECTORY / "generated" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")


def _format_gallery() -> str:
    text = "# Gallery\n\nThe scripts in `examples/` save figures in the working directory.\n"
    for script in sorted((DOCS_DIRECTORY.parent / "examples").glob("*.py")):
        summary = ast.get_docstring(ast.parse(script.read_text(encoding="utf-8")))
        text += f"\n## {script.name}\n\n{summary}\n\n"
        if (DOCS_DIRECTORY / "figures" / f"{script.stem}.png").exists():
            text += f"![{summary}](../figures/{script.stem}.png)\n\n"
        text += f"```{{literalinclude}} ../../examples/{script.name}\n:lines: 3-\n```\n"
    return text


def _format_reference(name: str) -> str:
    return (
        f"{name}\n{'=' * len(name)}\n\n.. automodule:: {name}\n"
        "   :members:\n   :imported-members:\n   :inherited-members: object, BaseException\n"
    )


def _is_sklearn_member(
    app: Sphinx, what: str, name: str, member: object, skip: bool, options: object
) -> bool | None:
    """Skip the methods inherited from scikit-learn; None leaves the decision to autodoc."""
    return (getattr(member, "__module__", None) or "").startswith("sklearn") or None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-skip-member", _is_sklearn_member)


_write_page("gallery.md", _format_gallery())
for name in ("sklearn", *jaxstat.__all__):
    if isinstance(getattr(jaxstat, name), type(jaxstat)):
        _write_page(f"jaxstat.{name}.rst", _format_reference(f"jaxstat.{name}"))
