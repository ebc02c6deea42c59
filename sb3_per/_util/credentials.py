"""Keywords that are named like keys, tokens, secrets or passwords, and how to keep them out of what is shared."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

HIDDEN = "<hidden>"

# Any value, or mappings, lists and tuples of values at any depth. A function returns the structure that it was given.
Nested: TypeAlias = Any

_BETWEEN_WORDS = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|\W")
# The next three match a name in lower case, with an underscore between its words.
_ALWAYS = re.compile(
    r"(secret|password|passwd|passphrase|credential)s?(_|$)|(^|_)(pwd|auth|authorization)$"
    r"|(^|_)(api|access|private|auth)_?(key|token)s?(_|$)"
)
# A number under such a name belongs to a game, so only text counts.
_IF_TEXT = re.compile(r"(^|_)(key|token|pass)(_\d+)?$")
# These name data, as "obs_key" and "pad_token" do.
_OF_DATA = re.compile(
    r"(^|_)(obs|observation|state|goal|action|mask|reward|info|image|pixels?|sort|dict)_key$"
    r"|(^|_)(pad|bos|eos|unk|sep|mask|start|stop|end)_token$"
)
_LIBRARIES = ("stable_baselines3.", "gymnasium.wrappers.")  # their wrappers' keys are those of observations
_PASSWORD_IN_ADDRESS = re.compile(r"(://[^/\s:@]*:)[^/\s@]+(?=@)")
# A keyword in text: 'name': value, name=value or name:value.
_NAME_IN_TEXT = re.compile(r"""['"](?P<quoted>[\w-]+)['"]: ?|\b(?P<bare>\w+)(=|:(?! ))""")
# Its value: a string in either kind of quotes, something in brackets, or a bare word.
_VALUE_IN_TEXT = re.compile(r"""b?'(\\.|[^'\\])*'|b?"(\\.|[^"\\])*"|(dict)?[(\[{].*?[)\]}]|[^\s,)}]+""")


def is_secret(name: object, value: object) -> bool:
    """Return whether a keyword with this name and this value looks like a secret."""
    if not isinstance(name, str) or value is None or isinstance(value, bool):
        return False
    words = _BETWEEN_WORDS.sub("_", name).lower()
    if _ALWAYS.search(words):
        return True
    if not isinstance(value, (str, bytes)) or _OF_DATA.search(words):
        return False
    return bool(_IF_TEXT.search(words))


def hidden(value: Nested) -> Nested:
    """Return a copy with ``HIDDEN`` in the place of each secret, at any depth."""
    if isinstance(value, Mapping):
        return {name: _hidden_under(name, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(hidden(item) for item in value)
    if isinstance(value, str) and _PASSWORD_IN_ADDRESS.search(value):
        return HIDDEN
    return value


def _hidden_under(name: object, value: Nested) -> Nested:
    if isinstance(name, str) and name.startswith(_LIBRARIES):
        return value
    is_class_path = isinstance(name, str) and "." in name and isinstance(value, Mapping)  # such as wrappers.Auth
    if is_secret(name, value) and not is_class_path:
        return HIDDEN
    return hidden(value)


def _is_hidden(value: object) -> bool:
    return isinstance(value, str) and value == HIDDEN


def hidden_names(value: Nested, name: str = "") -> list[str]:
    """List the keywords that ``hidden`` has emptied. ``name`` is the keyword of ``value`` itself."""
    names = []
    if isinstance(value, Mapping):
        for key, item in value.items():
            names += hidden_names(item, str(key))
    elif type(value) in (list, tuple):
        for item in value:
            names += hidden_names(item, name)
    elif _is_hidden(value):
        names.append(name)
    return names


def has_secrets(value: Nested) -> bool:
    """Return whether ``value`` holds a secret, or the place of a hidden one."""
    return bool(hidden_names(hidden(value)))


def without_hidden(value: Nested) -> Nested:
    """Return a copy that leaves out each item which is ``HIDDEN``."""
    if isinstance(value, Mapping):
        return {name: without_hidden(item) for name, item in value.items() if not _is_hidden(item)}
    if type(value) in (list, tuple):
        return type(value)(without_hidden(item) for item in value if not _is_hidden(item))
    return value


def restored(value: Nested, whole: Nested) -> Nested:
    """Return a copy of ``value`` whose hidden places are filled from the same places of ``whole``."""
    if _is_hidden(value):
        return whole
    if isinstance(value, Mapping) and isinstance(whole, Mapping):
        return {name: restored(item, whole.get(name, item)) for name, item in value.items()}
    if type(value) in (list, tuple) and type(whole) in (list, tuple) and len(value) == len(whole):
        return type(value)(map(restored, value, whole))
    return value


def hidden_in_text(text: str) -> str:
    """Hide the secrets in a command line, or in a message that quotes keywords as Python writes them."""
    pieces = []
    copied_up_to = 0
    for keyword in _NAME_IN_TEXT.finditer(text):
        name = keyword["quoted"] or keyword["bare"]
        if keyword.start() < copied_up_to or not is_secret(name, "some text"):
            continue
        value = _VALUE_IN_TEXT.match(text, keyword.end())
        if value is not None:
            pieces += [text[copied_up_to : keyword.end()], HIDDEN]
            copied_up_to = value.end()
    pieces.append(text[copied_up_to:])
    return _PASSWORD_IN_ADDRESS.sub(rf"\1{HIDDEN}", "".join(pieces))
