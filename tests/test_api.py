"""A program that was written against a release keeps working. Never regenerate these records."""

import json

import pytest

from tests.support.scripts import ROOT
from tests.support.surface import surface

RELEASES = sorted((ROOT / "tests" / "fixtures").glob("api-*.json"))


def positional(parameters):
    return [name for name, kind in parameters.items() if kind.startswith("POSITIONAL")]


def breaks(then, now):
    if isinstance(then, list):
        return [f"no longer {fact}" for fact in then if fact not in (now or ())]
    if then is None:
        return []
    if not isinstance(now, dict):
        return ["is no longer a function"]
    found = [
        f"{name} was {kind}, and is {now.get(name)}"
        for name, kind in then.items()
        if now.get(name) != kind
    ]
    found += [
        f"{name} is new and has no default"
        for name, kind in now.items()
        if name not in then and "=" not in kind and not kind.startswith("VAR")
    ]
    if positional(now)[: len(positional(then))] != positional(then):
        found.append("has its positional parameters in another order")
    return found


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_the_released_names_arguments_and_flags_stand(release):
    now, released = surface(), json.loads(release.read_text())
    assert [name for name in released if name not in now] == []
    assert [f"{name}: {b}" for name in released for b in breaks(released[name], now[name])] == []


def test_a_break_is_noticed():
    then = {"a": "POSITIONAL_OR_KEYWORD", "b": "POSITIONAL_OR_KEYWORD=1"}
    assert not breaks(then, {**then, "c": "KEYWORD_ONLY=2"})
    assert breaks(then, {**then, "c": "KEYWORD_ONLY"})
    assert breaks(then, {**then, "b": "POSITIONAL_OR_KEYWORD=2"})
    assert breaks(then, dict(reversed(then.items())))
    assert breaks(["defaults to 1"], ["defaults to 2"])
