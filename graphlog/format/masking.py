"""Keeps secrets on the command line out of the log."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

MASK = "***"
_SECRET_NAME = re.compile(
    r"(?i)secret|passw|passphrase|credential|token(?!s|iz)|(?:api|access|private|license).?key"
    r"|(?<![a-z])(?:key|auth|authorization|pass|pwd|pw|headers?|cookie|bearer|dsn|sig|signature)(?![a-z])"
)
_ASSIGNMENT = re.compile(r"""([\w.-]{1,100})(["']?\s?[=:]\s?)""")
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]{1,500}(?=@)")
_KNOWN_TOKEN = re.compile(
    r"\b(?:hf_|sk-|gh[pousr]_|xox[abp]-|AKIA|eyJ)[\w.-]{12,}|(?i:(?<=bearer )\S+)"
)


def masked_command(argv: Sequence[str], environ: Mapping[str, str]) -> list[str]:
    """Masks values of options with secret-like names, logins in URLs, and values of secret-like
    variables.
    """
    secrets = {
        part
        for name, value in environ.items()
        if _SECRET_NAME.search(name) and name != "PWD"
        for whole in (value, *(item.partition("=")[2].strip() for item in value.split(",")))
        # "Basic%20..." holds one too.
        for part in (whole, unquote(whole), unquote(whole).rpartition(" ")[2])
        if len(part) >= 8
    }
    masked = []
    for previous, argument in zip(["", *argv], argv, strict=False):
        if (
            re.fullmatch(r"--?[\w.-]+", previous)
            and _SECRET_NAME.search(previous)
            and not argument.startswith("--")
        ):
            masked.append(MASK)
            continue
        for secret in sorted(secrets, key=len, reverse=True):
            argument = argument.replace(secret, MASK)
        argument = _KNOWN_TOKEN.sub(MASK, _URL_LOGIN.sub(MASK, argument))
        assigned = next(
            (m for m in _ASSIGNMENT.finditer(argument) if _SECRET_NAME.search(m[1])), None
        )
        masked.append(argument[: assigned.end()] + MASK if assigned else argument)
    return masked
