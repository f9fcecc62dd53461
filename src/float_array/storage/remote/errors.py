"""obstore's errors in our own words. Its texts quote signed URLs, so none is passed on."""

import errno
import re
from collections.abc import Iterable

from float_array._runtime.messages import printable, quoted
from float_array.errors import FormatError


class Refused(OSError):
    """The server understood a request, and will not do it."""

    status = 0


class Transient(ConnectionError):
    """A failure that may pass, so that the request is worth retrying."""

    reached_server = True


class NoCredentials(PermissionError):
    """No request was sent, because there was nothing to sign it with."""


class NoLength(OSError):
    """The reply has no Content-Length, which obstore requires."""


class InvalidKey(FormatError):
    """A key has an empty or unprintable part, which obstore cannot represent."""


_STATUS_OF = {
    "FileNotFoundError": 404,
    "PermissionDeniedError": 403,
    "UnauthenticatedError": 401,
    "AlreadyExistsError": 412,
    "PreconditionError": 412,
    "NotSupportedError": 501,
    "NotImplementedError": 501,
}
# S3 sends these with a status that does not ask for a retry. botocore retries them too.
_TRANSIENT_CODES = re.compile(
    r"RequestTimeout|SlowDown|InternalError|Throttl|OperationAborted|ConditionalRequestConflict"
    r"|PriorRequestNotComplete|IncompleteBody|NoSuchUpload"
)
# Patterns in obstore's text, and what they mean.
_MISCONFIGURED = {
    "[Cc]ertificate": "its certificate is not trusted",
    "redirect without LOCATION|PermanentRedirect": "it is in another region: set AWS_REGION",
    "BadScheme": "it leads to plain http, which needs the client option allow_http",
    "ETag Header missing": "the server sends no ETag",
}
_UNREACHABLE = {
    "dns error|failed to lookup": "its name was not found",
    "ConnectionRefused|Connection refused": "the connection was refused",
    "Unreachable|kind: Connect,": "no connection could be made",
}
_TRANSPORT = (
    r"Error performing|HTTP error|HttpError|[Bb]ody|urlopen|timed out|Connection|Incomplete"
    r"|invalid list response"
)
_CREDENTIAL_SERVICES = r"/latest/api/token|/computeMetadata/|/metadata/identity/"


def translated(url: str, kind: str, text: str, secrets: Iterable[str] = ()) -> Exception:
    """Our error for one of obstore's, given the name of its class and its text."""
    url = printable(url)
    if re.search(_CREDENTIAL_SERVICES, text):
        return NoCredentials(
            errno.EACCES,
            "No credentials were found. Set them in the environment or in storage_options, or "
            "set skip_signature if this is public",
            url,
        )
    text = re.sub(r"https?://[^\s\"<]+", "...", text)  # a key may spell any of the words below
    text = re.sub(r'(?<=Object at location )\S+|(?<=path: ")[^"]*(?=",\s+source)', "...", text)
    found = re.search(r"(?:status code:|HTTP Error) (\d{3})", text)
    status = int(found[1]) if found else _STATUS_OF.get(kind, 0)
    if re.search("non-partial response|(Version|ETag) required", text):
        status = 501
    code = _element("Code", text)
    answer = f"the server answered {status or 200} {printable(code[:60])}".rstrip()
    body = re.search(r"status code: \d{3}[^:\n]*: (\S[^\n]*)", text)
    if message := _element("Message", text) or (body[1] if body and not code else ""):
        answer += f", {quoted(without(secrets, re.sub(r'[?][^ ]+', '?...', message)))}"
    if status in (408, 429) or (status >= 500 and status != 501) or _TRANSIENT_CODES.match(code):
        return Transient(_unreachable(url, answer))
    if status in (404, 410):
        what = "bucket" if re.search("NoSuchBucket|ContainerNotFound", text) else "file"
        return FileNotFoundError(errno.ENOENT, f"No such {what}", url)
    if status in (401, 403) or code == "AccessDenied":
        cause = f"Access was denied ({answer}). Check the credentials, and their rights to this"
        return PermissionError(errno.EACCES, cause, url)
    if cause := _meaning(_MISCONFIGURED, text):
        return ConnectionError(_unreachable(url, cause))
    if status or code:
        refusal = Refused(f"A request for {url} was refused: {answer}.")
        refusal.status = status
        return refusal
    if "Content-Length" in text:
        return NoLength(f"The server does not say how long {url} is.")
    if kind == "InvalidPathError" or re.search("Could not parse path|InvalidPath", text):
        key = re.search(r'[Pp]ath "([^"\n]*)"', text)
        return InvalidKey(
            f"{url} has the key {quoted(key[1] if key else url)}, a part of which is empty, "
            '".", ".." or unprintable. Rename or delete that object.'
        )
    if not re.search(_TRANSPORT, text):
        cause = without(secrets, text.partition("\n")[0])
        return OSError(f"A request for {url} failed: {printable(cause[:300])}")
    unreachable = _meaning(_UNREACHABLE, text)
    silent = "it timed out" if re.search("TimedOut|timed out", text) else None
    error = Transient(_unreachable(url, unreachable or silent or "the connection broke off"))
    error.reached_server = not unreachable
    return error


def without(secrets: Iterable[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "...") if len(secret) > 3 else text
    return text


def _element(name: str, text: str) -> str:
    found = re.search(rf"<{name}>([^<]*)</{name}>", text)
    return found[1] if found else ""


def _meaning(patterns: dict[str, str], text: str) -> str:
    return next((meaning for pattern, meaning in patterns.items() if re.search(pattern, text)), "")


def _unreachable(url: str, cause: str) -> str:
    return f"A request for {url} kept failing: {cause}. Check the address and the network."
