"""What a log keeps of the command line: the program and the names of its options.

Any value may be a secret, and no name says which, so every value is left out.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

MASK = "***"
# Python's own flags, then perhaps one option that takes a value, then that value.
_PYTHON_OPTION = re.compile(r"(-[bBdEhiIOPqRsSuvVx]*)(?:([cmWX])(.*))?", re.DOTALL)
_OPTION = re.compile(r"(--[A-Za-z][\w.-]{0,63}(?:=|\Z)|-[A-Za-z])(.*)", re.DOTALL | re.ASCII)
# The word after an option may be its value even if it starts with a dash, as a random token can.
_OPTION_AFTER_OPTION = re.compile(r"(--[a-z][a-z0-9_.-]{0,63}(?:=|\Z)|-[A-Za-z]\Z)(.*)", re.DOTALL)


def without_values(command: Sequence[str]) -> list[str]:
    words = iter(command[1:])
    # In a frozen or embedded program, the first argument is no script.
    is_python = command and re.search("python|pypy", os.path.basename(command[0]).lower())
    return [*command[:1], *(_up_to_the_program(words) if is_python else ()), *_option_names(words)]


def shareable(command: Sequence[str]) -> list[str]:
    """A log's command, or nothing if it has values, as the logs of earlier releases do."""
    return list(command) if without_values(command) == list(command) else []


def _up_to_the_program(words: Iterator[str]) -> Iterator[str]:
    """Python's own options, and the script or module. The program's arguments stay in `words`."""
    for word in words:
        if word == "-" or not word.startswith("-"):
            yield word
            return
        if word == "--":
            yield word
        elif word == "--check-hash-based-pycs":
            next(words, None)
            yield from (word, MASK)
        elif option := _PYTHON_OPTION.fullmatch(word):
            flags, letter, value = option.groups("")
            yield flags + letter
            if letter:
                value = value or next(words, "")
                yield value if letter == "m" else MASK
            if letter in ("c", "m"):
                return
        else:
            yield MASK
            return


def _option_names(words: Iterator[str]) -> Iterator[str]:
    pattern = _OPTION
    for word in words:
        if word == "--":
            yield from (word, *(MASK for _ in words))
            return
        option = pattern.fullmatch(word)
        name, value = option.groups() if option else ("", word)
        is_bare = name and not value and not name.endswith("=")
        yield name if is_bare else name + MASK
        pattern = _OPTION_AFTER_OPTION if is_bare else _OPTION
