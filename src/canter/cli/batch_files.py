"""OpenAI's batch format: a file with a request on each line, and one with a result on each line.

A result's id is a hash of its request, so the file of results is all that a second run needs to find what is left.
"""

import codecs
import hashlib
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter.cli.inputs import reading
from canter.errors import RequestError

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings")
_ID = re.compile(r"batch_req_[0-9a-f]{32}")
_RESULT_START = b'{"id": "batch_req_'


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A line of the input: a request, or the `mistake` that keeps it from being one."""

    id: str
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    mistake: str | None = None

    def result(self, status: int, reply: Any) -> dict[str, Any]:
        response = {"status_code": status, "request_id": self.id.removeprefix("batch_"), "body": reply}
        error = None
        if status != 200:
            error = {"code": reply["error"]["code"] or reply["error"]["type"], "message": reply["error"]["message"]}
        return {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}

    def refusal(self) -> dict[str, Any]:
        error = {"code": "invalid_request_error", "message": self.mistake}
        return {"id": self.id, "custom_id": self.custom_id, "response": None, "error": error}


def read_entries(path: Path) -> list[Entry]:
    """One for each line that is not blank."""
    with reading(path):
        data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise RequestError(f"{path} is not UTF-8 text: save it as UTF-8")
    entries: list[Entry] = []
    first_lines: dict[str, int] = {}
    copies: Counter[bytes] = Counter()
    for number, line in enumerate(data.splitlines(), 1):
        if not (line := line.removeprefix(codecs.BOM_UTF8).strip()):
            continue
        custom_id, request, mistake = None, {}, None
        try:
            fields = _parse(line)
            custom_id = fields["custom_id"]
            request = _request(fields)
            if (first := first_lines.setdefault(custom_id, number)) != number:
                raise ValueError(f"its custom_id is also that of line {first}")
            line = json.dumps([custom_id, fields["url"], fields["body"]]).encode()  # however the file is spaced
        except ValueError as error:
            mistake = f"line {number}: {error}"
        copies[digest := hashlib.sha256(line).digest()] += 1
        id = f"batch_req_{hashlib.sha256(b'%b%d' % (digest, copies[digest])).hexdigest()[:32]}"
        entries.append(Entry(id=id, custom_id=custom_id, mistake=mistake, **request))
    return entries


def _parse(line: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(line.decode())
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(f"it is not JSON in UTF-8: {reason}") from None
    if not isinstance(fields, dict):
        raise ValueError("it must be a JSON object")
    if not isinstance(fields.get("custom_id"), str):
        raise ValueError("custom_id must be a string")
    return fields


def _request(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("method", "POST") != "POST":
        raise ValueError("method must be POST")
    if fields.get("url") not in URLS:
        raise ValueError(f"url must be one of {', '.join(URLS)}")
    if not isinstance(body := fields.get("body"), dict):
        raise ValueError("body must be a JSON object")
    extra = body.get("extra_params")  # whose fields the server takes as the body's own
    if body.get("stream") or (isinstance(extra, dict) and extra.get("stream")):
        raise ValueError("stream must be false in a batch")
    return {"url": fields["url"], "body": json.dumps(body).encode()}


def resume(path: Path, entries: Sequence[Entry]) -> tuple[list[Entry], int]:
    """The entries that have no result in the file yet, and how many of the others failed.

    What no longer stands is dropped from it: a torn last line, a failure that was the machine's, and that of a line
    which has since been changed. An answer is never dropped.
    """
    if not path.is_file():
        return list(entries), 0
    with reading(path):
        data = path.read_bytes()
    left, kept, failed = {entry.id: entry for entry in entries}, [], 0
    requests = {entry.custom_id: entry for entry in entries if not entry.mistake}
    for number, line in enumerate(lines := data.splitlines(), 1):
        try:
            result = json.loads(line)
            id, custom_id, status = (
                result["id"],
                result["custom_id"],
                (result["response"] or {}).get("status_code", 400),
            )
            entry = left.get(id) if _ID.fullmatch(id) else requests.get(custom_id)  # another program's ids tell nothing
            lasting = status < 500
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            torn = number == len(lines) and _RESULT_START.startswith(line[: len(_RESULT_START)].rstrip(b"\0"))
            if torn or not line.strip():
                continue
            raise RequestError(f"line {number} of {path} is not a batch result: choose another --output") from None
        if status == 200 and entry is None and custom_id in requests and requests[custom_id].id != id:
            changed = f"{path} has the answer to another request with the custom_id {custom_id!r:.100}"
            raise RequestError(f"{changed}: delete line {number} there, or choose another --output")
        if status == 200 or (entry and lasting):
            kept.append(line + b"\n")
            if entry and left.pop(entry.id, None):
                failed += status != 200
    if (standing := b"".join(kept)) != data:
        _rewrite(path.resolve(), standing)
    return list(left.values()), failed


def _rewrite(path: Path, data: bytes) -> None:
    """In one move, so that an interruption loses nothing."""
    fresh = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    with fresh.open("xb") as file:
        shutil.copymode(path, fresh)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    fresh.replace(path)
