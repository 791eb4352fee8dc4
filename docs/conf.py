"""Sphinx's settings, for docs/build.

The source folder is the repository's root, so a relative link leads to the same place in a plain
file and on the site. A link to a file that is no page, such as an example, becomes a download.
"""

from importlib.metadata import version as installed_version
from pathlib import Path

from sphinx.util import inspect

project = "lightning_devmove"
release = installed_version("lightning-devmove")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]
exclude_patterns = [".*", "build"]

default_role = "code"
smartquotes = False
myst_heading_anchors = 4

autodoc_member_order = "bysource"
maximum_signature_line_length = 90
add_module_names = False
python_use_unqualified_type_names = True

html_theme = "furo"
html_title = project
html_show_copyright = False
html_copy_source = False


def show_constructor(app, what, name, thing, options, signature, returned):
    """Tasks and callbacks have a `__new__` that takes anything, and autodoc would show that."""
    if what != "class" or "(*args" not in (signature or ""):
        return None
    constructor = inspect.signature(thing.__init__, bound_method=True)
    style = {"show_return_annotation": False, "unqualified_typehints": True}
    return inspect.stringify_signature(constructor, **style), None


def write_front_page(app, exception):
    """The landing page is one folder down, where a web server would not look for it."""
    if exception is None and app.builder.name == "html":
        redirect = f'<!DOCTYPE html><meta http-equiv="refresh" content="0; url={root_doc}.html">\n'
        Path(app.outdir, "index.html").write_text(redirect, encoding="utf-8")


def setup(app):
    app.connect("autodoc-process-signature", show_constructor)
    app.connect("build-finished", write_front_page)
