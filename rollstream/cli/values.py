"""Reads the values that people write: after `NAME=` on the command line, and in a YAML file."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml.constructor import ConstructorError

_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9][0-9_]*"
# YAML 1.1 takes 3e-4 and None for text, 010 for 8, 1:30 for 90, and 2024-01-02 for a date.
_PLAIN = {
    "null": "~|null|Null|NULL|None|",
    "bool": "(?i:true|false|yes|no|on|off)",
    "int": f"[-+]?{_DIGITS}",
    "float": rf"[-+]?(({_DIGITS}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|\.?inf)",
    "merge": "<<",
    "tuple": r"\(.*\)",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + kind, re.compile(f"({form})$")) for kind, form in _PLAIN.items()]
    }

    def peek(self, index: int = 0) -> Any:
        """Editors insert tabs, and text from a web page has no-break spaces."""
        character = str(super().peek(index))
        return " " if character in "\t\xa0" else character

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise ConstructorError(None, None, f"{name!r} is given twice", key.start_mark)
            seen.add(name)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep=True)
        except (ValueError, KeyError, AttributeError):  # such as `!!int many`
            problem = f"{node.value!r} is no {node.tag.removeprefix(_TAG)}"
            raise ConstructorError(None, None, problem, node.start_mark) from None


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value.replace("_", "")))
_Loader.add_constructor(_TAG + "tuple", lambda _, node: _literal_or_text(node.value))
_Loader.add_constructor(_TAG + "timestamp", lambda _, node: node.value)
_Loader.add_constructor(
    _TAG + "float", lambda _, node: float(node.value.replace("_", "").replace(".inf", "inf"))
)


def _literal_or_text(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    return text


class _ConfigLoader(_Loader):
    def check_printable(self, data: str) -> None:
        """PyYAML calls it with the decoded file. Its own error has no line."""
        indents = [re.search(rf"(?<![^\r\n])[ \t]*{x}[ \t]*[^\s#]", data) for x in " \t"]
        if found := self.NON_PRINTABLE.search(data):
            problem = f"it holds the control character {found[0]!r}"
        elif all(indents):  # how deep a tab is depends on the editor
            found, problem = indents[1], "it is indented with a tab, and other lines with spaces"
        if found:
            line = len(f"{data[: found.start()]}.".encode().splitlines()) - 1
            raise ConstructorError(None, None, problem, yaml.Mark("", 0, line, 0, None, 0))

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        is_blank = isinstance(event, yaml.ScalarEvent) and not event.value
        if parent is None and not (is_blank or isinstance(event, yaml.MappingStartEvent)):
            problem = "expected a name, a colon and a space"
            raise ConstructorError(None, None, problem, event.start_mark)
        return super().compose_node(parent, index)


class Entry(NamedTuple):
    """A name and its value, and where in a file they stand, if they come from one."""

    name: str
    value: Any
    place: str | None = None


def assignments(flag: str, texts: Iterable[str] | None) -> Iterator[Entry]:
    """Reads each `NAME=VALUE` of a repeatable flag."""
    for text in texts or ():
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value):
            raise ValueError(f"{flag} takes NAME=VALUE, with no space around the =, not {text!r}.")
        try:
            yield Entry(name, parse_value(value))
        except yaml.YAMLError as error:
            problem = getattr(error, "problem", "it holds a control character")
            raise ValueError(f"{flag} {text} cannot be read: {problem}.") from None


def parse_value(text: str) -> Any:
    """A Python literal, or else what a config file would make of it. Other text stays whole."""
    if "#" not in text or text[0] in "([{'\"":
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(text)
    if text[0] in "[{" or re.fullmatch(
        f"{_PLAIN['null']}|{_PLAIN['bool']}|{_PLAIN['float']}", text
    ):
        return yaml.load(text, _Loader)
    return text


def parse_call(text: str) -> tuple[str, list[Any], dict[str, Any]]:
    """Splits `module:name(1, key=2)` into the reference and its arguments. No code is run."""
    if not (found := re.fullmatch(r"(.*?:[\w.]+)\s*(\(.*)", text.strip(), re.DOTALL)):
        return text.strip(), [], {}
    try:
        call: Any = ast.parse("f" + found[2], mode="eval").body
        if isinstance(call.func, ast.Name) and all(each.arg for each in call.keywords):
            keywords = {each.arg: _literal(each.value) for each in call.keywords}
            return found[1], [_literal(each) for each in call.args], keywords
    except (SyntaxError, ValueError, TypeError, AttributeError):
        pass
    raise ValueError(
        f"The arguments in {text!r} must be plain Python values, as in Name(4, mode='fast'). For "
        "anything else, name a function of your own."
    )


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Name) and node.id in ("true", "false", "null", "inf"):
        return parse_value(node.id)
    return ast.literal_eval(node)


def read_config(path: Path, sections: Iterable[str]) -> list[Entry]:
    """The file's entries. Those inside one of `sections` are named `section.name`."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"--config cannot read {path}: {error.strerror}.") from None
    try:
        loader = _ConfigLoader(data)
        if (root := loader.get_single_node()) and root.value:
            return list(_entries(loader, root, path, {*sections}, ""))
        warnings.warn(f"{path} holds no options.", stacklevel=1)
        return []
    except yaml.reader.ReaderError as error:
        line = len((data[: error.position] + b".").splitlines())
        problem = "this is not UTF-8 text. Save the file as UTF-8"
    except yaml.MarkedYAMLError as error:
        # An open bracket or quote, or a missing colon, is noticed only on a later line.
        began_earlier = error.context_mark and not re.search("block|single", str(error.context))
        mark: Any = error.context_mark if began_earlier else error.problem_mark
        line = mark.line + 1
        problem = (
            f"{error.problem}. A config file is UTF-8 text, with YAML lines such as 'lr: 3e-4'"
        )
    raise ValueError(f"{path}, line {line}: {problem}.")


def _entries(
    loader: _Loader, node: Any, path: Path, sections: set[str], prefix: str
) -> Iterator[Entry]:
    loader.flatten_mapping(node)
    for key, value in node.value:
        name = prefix + str(loader.construct_object(key))
        if name in sections and isinstance(value, yaml.MappingNode):
            yield from _entries(loader, value, path, sections, f"{name}.")
        else:
            place = f"{path}, line {key.start_mark.line + 1}"
            yield Entry(name, loader.construct_object(value), place)
