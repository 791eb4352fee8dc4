"""docs/api.md lists every public name, and the docstrings that it renders are complete."""

import doctest
import inspect
import re

import pytest

import lightning_devmove as devmove

from .helpers import ROOT

PAGE = (ROOT / "docs" / "api.md").read_text("utf-8")
ENTRIES = re.findall(r"^\.\. auto(?:class|function):: (\w+).*(?:\n +:members: (.*))?", PAGE, re.M)
MEMBERS = [f"{name}.{member}" for name, listed in ENTRIES for member in re.findall(r"\w+", listed)]
# Users are handed these, and never make one.
RESULT_TYPES = {"Active", "Gathered", "LossShares", "Predictions", "Results", "Scores"}
CALLED = sorted(set(devmove.__all__) - RESULT_TYPES)


def find(dotted_name):
    found = devmove
    for part in dotted_name.split("."):
        found = getattr(found, part)
    return found


def arguments_of(thing):
    function = thing.__init__ if inspect.isclass(thing) else thing
    if not inspect.isfunction(function):  # a property, or a class with no constructor
        return []
    return [name for name in inspect.signature(function).parameters if name != "self"]


def described_arguments(thing):
    """Not by `inspect.getdoc`, which would fall back on a base class's docstring."""
    section = re.search(r"^Args:\n((?: .*\n?)+)", inspect.cleandoc(thing.__doc__ or ""), re.M)
    return re.findall(r"^ {4}\**(\w+): \S", section[1], re.M) if section else []


def test_the_page_lists_each_public_name_once():
    assert sorted(name for name, _ in ENTRIES) == sorted(devmove.__all__)


@pytest.mark.parametrize("name", [*devmove.__all__, *MEMBERS])
def test_all_that_is_listed_has_a_docstring(name):
    assert find(name).__doc__


@pytest.mark.parametrize("name", [*CALLED, *MEMBERS])
def test_a_docstring_describes_exactly_the_arguments_in_their_order(name):
    assert described_arguments(find(name)) == arguments_of(find(name))


@pytest.mark.parametrize("name", CALLED)
def test_an_example_uses_the_name_and_shows_output(name):
    examples = doctest.DocTestParser().get_examples(find(name).__doc__ or "")
    assert any(re.search(rf"\b{name}\(|class \w+\({name}\b", one.source) for one in examples)
    assert any(one.want for one in examples)
