"""Keywords that are named like keys, tokens, secrets or passwords, and how to keep them out of what is shared."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"

# These two match a name in lower case, with an underscore between its words.
_ALWAYS = re.compile(
    r"(secret|password|passwd|passphrase|credential)s?(_|$)|(^|_)(pwd|auth|authorization)$"
    r"|(^|_)(api|access|private|auth)_?(key|token)s?(_|$)"
)
# A number or a flag under such a name is a game's, and "obs_key" or "pad_token" name data.
_IF_TEXT = re.compile(r"(^|_)(key|token|pass)(_\d+)?$")
_OF_DATA = re.compile(
    r"(^|_)(obs|observation|state|goal|action|mask|reward|info|image|pixels?|sort|dict)_key$"
    r"|(^|_)(pad|bos|eos|unk|sep|mask|start|stop|end)_token$"
)
_LIBRARIES = ("stable_baselines3.", "gymnasium.wrappers.")  # their wrappers' keys are those of observations
_PASSWORD_IN_ADDRESS = re.compile(r"(://[^/\s:@]*:)[^/\s@]+(?=@)")
_NAME_IN_TEXT = re.compile(r"""['"](?P<quoted>[\w-]+)['"]: ?|\b(?P<bare>\w+)(=|:(?! ))""")
_VALUE_IN_TEXT = re.compile(r"""b?'(\\.|[^'\\])*'|b?"(\\.|[^"\\])*"|(dict)?[(\[{].*?[)\]}]|[^\s,)}]+""")


def is_secret(name: object, value: Any) -> bool:
    if not isinstance(name, str) or value is None or isinstance(value, bool):
        return False
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W", "_", name).lower()
    if _ALWAYS.search(words):
        return True
    return isinstance(value, (str, bytes)) and bool(_IF_TEXT.search(words)) and not _OF_DATA.search(words)


def hidden(value: Any) -> Any:
    """A copy with ``HIDDEN`` in the place of each secret, at any depth."""
    if isinstance(value, Mapping):
        return {name: _hidden_under(name, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(hidden, value))
    if isinstance(value, str) and _PASSWORD_IN_ADDRESS.search(value):
        return HIDDEN
    return value


def _hidden_under(name: object, value: Any) -> Any:
    if isinstance(name, str) and name.startswith(_LIBRARIES):
        return value
    is_class_path = isinstance(name, str) and "." in name and isinstance(value, Mapping)  # such as wrappers.Auth
    return HIDDEN if not is_class_path and is_secret(name, value) else hidden(value)


def _is_hidden(value: Any) -> bool:
    return isinstance(value, str) and value == HIDDEN


def hidden_names(value: Any, name: str = "") -> list[str]:
    """The keywords that ``hidden`` has emptied."""
    if isinstance(value, Mapping):
        return [found for key, item in value.items() for found in hidden_names(item, str(key))]
    if type(value) in (list, tuple):
        return [found for item in value for found in hidden_names(item, name)]
    return [name] if _is_hidden(value) else []


def has_secrets(value: Any) -> bool:
    return bool(hidden_names(hidden(value)))


def without_hidden(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: without_hidden(item) for name, item in value.items() if not _is_hidden(item)}
    if type(value) in (list, tuple):
        return type(value)(without_hidden(item) for item in value if not _is_hidden(item))
    return value


def restored(value: Any, whole: Any) -> Any:
    """``value``, with what ``whole`` has in the places that are hidden."""
    if _is_hidden(value):
        return whole
    if isinstance(value, Mapping) and isinstance(whole, Mapping):
        return {name: restored(item, whole.get(name, item)) for name, item in value.items()}
    if type(value) in (list, tuple) and type(whole) in (list, tuple) and len(value) == len(whole):
        return type(value)(map(restored, value, whole))
    return value


def hidden_in_text(text: str) -> str:
    """For a command line, or a message that quotes keywords as Python writes them."""
    pieces = []
    done = 0
    for name in _NAME_IN_TEXT.finditer(text):
        value = _VALUE_IN_TEXT.match(text, name.end())
        if name.start() >= done and value is not None and is_secret(name["quoted"] or name["bare"], value[0]):
            pieces += [text[done : name.end()], HIDDEN]
            done = value.end()
    return _PASSWORD_IN_ADDRESS.sub(rf"\1{HIDDEN}", "".join([*pieces, text[done:]]))
