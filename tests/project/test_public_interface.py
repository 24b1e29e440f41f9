"""Every public class and function explains its arguments and its result, and its examples run."""

import doctest
import importlib.util
import inspect
import re

import pytest

import shards

ray = shards.ray
MODULES = "torchxb", "torchxb.compat", "torchxb.sb3", "torchxb.sb3.contrib"
MODULES += ("torchxb.torchrl",) if importlib.util.find_spec("torchrl") else ()


def exported(module):
    package = importlib.import_module(module)
    return [member for name in package.__all__ if callable(member := getattr(package, name))]


PUBLIC = pytest.mark.parametrize(
    "public",
    [member for module in MODULES for member in exported(module)],
    ids=lambda m: m.__name__,
)


def our_members(public):
    """The public methods and properties that torchxb defines, each with the class that does."""
    for name in dir(public) if inspect.isclass(public) else ():
        owner = next(base for base in public.__mro__ if name in vars(base))
        if owner.__module__.startswith("torchxb") and (name == "__init__" or name[0] != "_"):
            member = getattr(public, name)
            if inspect.isroutine(member) or isinstance(member, property):
                yield owner, name, member


def gaps(label, function, text, is_constructor=False):
    """What the docstring `text` leaves out about a function, or has too much."""
    if not text:
        return [f"{label} has no docstring"]
    signature = inspect.signature(function)
    names = {name for name in signature.parameters if name != "self" and name[0] != "_"}
    described = set(re.findall(r":param \**(\w+):", text))
    found = [f"{label} lacks :param {name}:" for name in sorted(names - described)]
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        found += [f"{label} has no argument {name}" for name in sorted(described - names)]
    if not is_constructor and signature.return_annotation is not None and ":return:" not in text:
        found.append(f"{label} lacks :return:")
    return found


def documentation_gaps(public):
    if not inspect.isclass(public):
        return gaps(public.__name__, public, public.__doc__)
    found = []
    for owner, name, member in our_members(public):
        label = f"{owner.__name__}.{name}"
        if isinstance(member, property):
            found += [] if member.__doc__ else [f"{label} has no docstring"]
        elif name != "__init__":
            found += gaps(label, member, member.__doc__)
        elif "the constructor is private" not in owner.__doc__:
            found += gaps(owner.__name__, member, owner.__doc__, is_constructor=True)
    return found


def failed_examples(public):
    """Runs each docstring's examples on their own, and returns doctest's report of what failed."""
    texts = [public.__doc__, *(member.__doc__ for *_, member in our_members(public))]
    report, runner = [], doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for text in filter(None, texts):
        names = {public.__name__: public}
        test = doctest.DocTestParser().get_doctest(text, names, public.__name__, None, 0)
        runner.run(test, out=report.append)
    if inspect.isclass(public) and ">>>" not in public.__doc__:
        report.append(f"{public.__name__} has no example")
    return "".join(report)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@PUBLIC
def test_arguments_and_results_are_documented(public):
    assert "\n".join(documentation_gaps(public)) == ""


@PUBLIC
def test_the_examples_run(public):
    assert failed_examples(public) == ""


@pytest.mark.slow
def test_the_ray_classes_are_documented_and_their_examples_run(ray):
    for public in exported("torchxb.ray"):
        assert "\n".join(documentation_gaps(public)) + failed_examples(public) == ""


def test_gaps_and_wrong_examples_are_found():
    def halve(number, exactly) -> int:
        """:param number: Any
        :param digits: Gone

        >>> halve(4, True)
        3
        """
        return number // 2

    assert documentation_gaps(halve) == [
        "halve lacks :param exactly:",
        "halve has no argument digits",
        "halve lacks :return:",
    ]
    assert "Got:\n    2" in failed_examples(halve)
