"""Configures Sphinx for `make docs`, in which every warning is an error."""

from sphinx.util.logging import getLogger

project = "rowsparse"
root_doc = "docs/index"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "docs/*.md",
    "examples/README.md",
]
exclude_patterns = [".*", "build"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.mermaid"]
html_theme, html_title, html_show_copyright = "furo", project, False
default_role = "code"
myst_heading_anchors, myst_fence_as_directive = 3, ["mermaid"]
autodoc_typehints, autodoc_inherit_docstrings, add_module_names = "none", False, True
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_mock_imports = ["accelerate", "lightning", "transformers"]
napoleon_use_ivar = True


def require_a_docstring(app, kind, name, thing, options, lines):
    if kind in ("function", "class", "exception", "method") and not any(lines):
        getLogger(__name__).warning(f"the public name {name} has no docstring")


def skip_tuple_fields(app, kind, name, thing, skip, options):
    return True if str(thing.__doc__).startswith("Alias for field") else None


def setup(app):
    app.connect("autodoc-skip-member", skip_tuple_fields)
    app.connect("autodoc-process-docstring", require_a_docstring)
