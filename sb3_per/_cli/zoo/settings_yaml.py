"""A settings file, read as YAML 1.2."""

from __future__ import annotations

import re
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

MOST_LEVELS = 50
_WITH_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_WORD_FOR_A_BOOL = re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")


def number(text: str) -> float:
    """Read a number, as an int if it is whole, since 1e5 may be a count."""
    value = float(text)
    return int(value) if value.is_integer() else value


class _Resolver(VersionedResolver):
    """Reads 1e5 with ``number``, and "no" as false, as the Zoo does: as text, an env would take it for true."""

    def resolve(self, kind: type[Node], value: str, implicit: tuple[bool, bool]) -> Tag:
        if kind is ScalarNode and implicit[0]:  # a value without quotes or a tag
            if _WITH_EXPONENT.fullmatch(value):
                return Tag(suffix="!number")
            if _WORD_FOR_A_BOOL.fullmatch(value):
                return Tag(suffix="tag:yaml.org,2002:bool")
        return super().resolve(kind, value, implicit)


class _Constructor(SafeConstructor):
    def flatten_mapping(self, node: MappingNode) -> None:
        """Refuse a key that is given twice.

        The library's own check passes over a block that has ``<<``, and prints values, which may be secret.
        """
        n_merged = len(node.merge or ())  # a block that was flattened before starts with the merged keys
        lines: dict[str, int] = {}
        for key, _ in node.value[n_merged:]:
            if isinstance(key, ScalarNode):
                if key.value in lines:
                    problem = f"{key.value} is given twice, first in line {lines[key.value]}. Join the two, or keep one"
                    raise ConstructorError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        super().flatten_mapping(node)


_Constructor.add_constructor("!number", lambda _, node: number(node.value))


def too_deep(source: str) -> ValueError:
    return ValueError(f"{source} is nested too deeply: settings may have at most {MOST_LEVELS} levels")


def read_yaml(source: str) -> object:
    """Read a file. An error says where the mistake is, and for the common ones how to mend it."""
    reader = YAML(typ="safe", pure=True)
    reader.Resolver = _Resolver
    reader.Constructor = _Constructor
    reader.max_depth = MOST_LEVELS
    content = Path(source).read_bytes()
    try:
        return reader.load(content)
    except MaxDepthExceededError:
        raise too_deep(source) from None
    except ReaderError as error:
        raise ValueError(
            f"{source} is not valid YAML: {error.reason} at position {error.position}. Save it as UTF-8 text"
        ) from error
    except MarkedYAMLError as error:
        raise ValueError(f"{source} is not valid YAML: {_explained(error)}{_remedy(error, content)}") from None
    except (YAMLError, ValueError) as error:
        raise ValueError(f"{source} is not valid YAML: {error}") from error


def _explained(error: MarkedYAMLError) -> str:
    """Return the library's message without its excerpt of the file, which may hold a secret."""
    parts = []
    for text, mark in [(error.context, error.context_mark), (error.problem, error.problem_mark)]:
        if text and mark:
            parts.append(f"in line {mark.line + 1}, {text}")
        elif text:
            parts.append(text)
    return ": ".join(parts)


def _remedy(error: MarkedYAMLError, content: bytes) -> str:
    """Return a sentence to add for a slip that the library's message does not explain, or else nothing."""
    if "'\\t'" in str(error.problem):
        return ". Indent with spaces, not tabs"
    for line_number, line in enumerate(content.splitlines(), 1):
        if "\N{NO-BREAK SPACE}".encode() in line.partition(b"#")[0]:
            return f". Line {line_number} has a no-break space, as text from a web page may: type a plain one"
    if "escape" in str(error.problem):
        return ". Put a path with backslashes in single quotes"
    if "expected ':'" in str(error.problem):
        return ". A key needs a colon and a space after it"
    return ""
