"""A settings file, read as YAML 1.2."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

MOST_LEVELS = 50
_WITH_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_WORD_FOR_A_FLAG = re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")


def number(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)


class _Resolver(VersionedResolver):
    """1e5 may be a count. And "no" is false, as in the Zoo: as text, an env would take it for true."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and implicit[0]:
            if _WITH_EXPONENT.fullmatch(value):
                return Tag(suffix="!number")
            if _WORD_FOR_A_FLAG.fullmatch(value):
                return Tag(suffix="tag:yaml.org,2002:bool")
        return super().resolve(kind, value, implicit)


class _Constructor(SafeConstructor):
    def flatten_mapping(self, node: Any) -> Any:
        """The library's own check passes over a block that has ``<<``, and prints values, which may be secret."""
        lines: dict[str, int] = {}
        for key, _ in node.value[len(node.merge or ()) :]:  # a block that was flattened before starts with the merged
            if isinstance(key, ScalarNode):
                if key.value in lines:
                    problem = f"{key.value} is given twice, first in line {lines[key.value]}. Join the two, or keep one"
                    raise ConstructorError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return super().flatten_mapping(node)


_Constructor.add_constructor("!number", lambda _, node: number(node.value))


def too_deep(source: str) -> ValueError:
    return ValueError(f"{source} is nested too deeply: settings may have at most {MOST_LEVELS} levels")


def read_yaml(source: str) -> Any:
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
    """Without the library's excerpt of the file, which may hold a secret."""
    parts = ((error.context, error.context_mark), (error.problem, error.problem_mark))
    said = [f"in line {mark.line + 1}, {text}" if mark else text for text, mark in parts if text]
    return ": ".join(said)


def _remedy(error: MarkedYAMLError, content: bytes) -> str:
    """For the slips that YAML's own words do not explain."""
    if "'\\t'" in str(error.problem):
        return ". Indent with spaces, not tabs"
    for place, line in enumerate(content.splitlines(), 1):
        if "\N{NO-BREAK SPACE}".encode() in line.partition(b"#")[0]:
            return f". Line {place} has a no-break space, as text from a web page may: type a plain one"
    if "escape" in str(error.problem):
        return ". Put a path with backslashes in single quotes"
    if "expected ':'" in str(error.problem):
        return ". A key needs a colon and a space after it"
    return ""
