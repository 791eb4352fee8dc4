"""The examples in docstrings run as a user would paste them."""

import os

import pytest


@pytest.fixture(autouse=True)
def pasted(request):
    """An example gets none of its module's names, and leaves no file or variable behind."""
    if not isinstance(request.node, pytest.DoctestItem):
        yield
        return
    request.node.dtest.globs = {"__name__": "__main__"}
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)
