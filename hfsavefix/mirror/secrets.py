"""Keeps credentials out of messages, and the Hub's token out of the mirror."""

from __future__ import annotations

import contextlib
import os
import pickletools
import re
import zipfile
from pathlib import Path
from urllib.parse import unquote

ARGUMENTS = "training_args.bin"
# A password may hold any character, so it runs to the last "@". `hf://user/repo@revision` has no colon before that.
_LOGIN = re.compile(r"(?<=://)(?:[^/]*:.*|[^/]*)(?=@)")
_QUERY = re.compile(r"(?<=\?).+")
_SECRET_NAME = re.compile(r"KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL|CONNECTION_STRING", re.IGNORECASE)
_TOKEN_FIELDS = ("hub_token", "push_to_hub_token")
_MEMO_OPCODES = ("BINPUT", "LONG_BINPUT", "MEMOIZE")


def shown(url: str) -> str:
    return _QUERY.sub("***", _LOGIN.sub("***", url))


def hidden_in(message: str, url: str) -> str:
    """Returns a driver's message without the secrets of the URL and of the environment."""
    logins = _LOGIN.findall(url)
    secrets = {*logins, *_QUERY.findall(_LOGIN.sub("", url))}
    for password in (login.partition(":")[2] or login for login in logins):
        secrets |= {password, *re.split(r"[/:@?#]", unquote(password))}  # a driver may have taken it apart there
    secrets |= set(map(unquote, secrets))
    secrets |= {value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) > 5}
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        message = re.sub(re.escape(secret), "***", message, flags=re.IGNORECASE)  # a host's name is lowercased
    return re.sub(r"(://\S*?\?)\S+", r"\1***", message)


def copy_without_tokens(arguments: Path, target: Path) -> bool:
    """Copies `training_args.bin` with None for the Hub's token. Returns False, and copies nothing, if it has none."""
    with contextlib.suppress(zipfile.BadZipFile, ValueError), zipfile.ZipFile(arguments) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
        clean = {name: _without_tokens(data) if name.endswith("data.pkl") else data for name, data in members.items()}
        if clean != members:
            with zipfile.ZipFile(target, "w") as copy:
                for name, data in clean.items():
                    copy.writestr(name, data)
            return True
    return False


def _without_tokens(pickled: bytes) -> bytes:
    """Edits the opcodes, so nothing is unpickled."""
    opcodes = list(pickletools.genops(pickled))
    ends = [*(start for _, _, start in opcodes[1:]), len(pickled)]
    pieces, previous = [], None
    for (opcode, value, start), end in zip(opcodes, ends):
        is_a_token = previous in _TOKEN_FIELDS and "UNICODE" in opcode.name
        pieces.append(b"N" if is_a_token else pickled[start:end])
        if opcode.name not in _MEMO_OPCODES:
            previous = None if is_a_token else value
    return b"".join(pieces)
