"""Translation of obstore's exceptions into standard ones with short messages.

obstore's messages contain the whole request URL, which may be signed, so they are never passed on.
"""

import errno
import re
from collections.abc import Iterable

from float_array._runtime.messages import printable, quoted
from float_array.errors import FormatError


class Refused(OSError):
    """The server rejected a request with the HTTP code in `status`, and a retry will not help."""

    status = 0


class Transient(ConnectionError):
    """A request failed for a reason that may be temporary, so the request can be retried."""

    reached_server = True


class NoCredentials(PermissionError):
    """A request could not be sent, because no credentials were found to sign it."""


class NoLength(OSError):
    """The reply has no Content-Length, which obstore requires."""


class InvalidKey(FormatError):
    """An object key has an empty or unprintable path segment, which obstore cannot represent."""


_STATUS_BY_ERROR_CLASS = {
    "FileNotFoundError": 404,
    "PermissionDeniedError": 403,
    "UnauthenticatedError": 401,
    "AlreadyExistsError": 412,
    "PreconditionError": 412,
    "NotSupportedError": 501,
    "NotImplementedError": 501,
}
# S3 sends these error codes with a status that is not normally retried. botocore retries them too.
_TRANSIENT_CODES = re.compile(
    r"RequestTimeout|SlowDown|InternalError|Throttl|OperationAborted|ConditionalRequestConflict"
    r"|PriorRequestNotComplete|IncompleteBody|NoSuchUpload"
)
# Patterns in obstore's error messages, and the cause to report for each.
_MISCONFIGURED = {
    "[Cc]ertificate": "the server's certificate is not trusted",
    "redirect without LOCATION|PermanentRedirect": "the region is wrong: set AWS_REGION",
    "BadScheme": "the request goes to plain http, which needs the client option allow_http",
    "ETag Header missing": "the server sends no ETag",
}
_UNREACHABLE = {
    "dns error|failed to lookup": "the host name was not found",
    "ConnectionRefused|Connection refused": "the connection was refused",
    "Unreachable|kind: Connect,": "no connection could be made",
}
_TRANSPORT_ERRORS = (
    r"Error performing|HTTP error|HttpError|[Bb]ody|urlopen|timed out|Connection|Incomplete"
    r"|invalid list response"
)
_CREDENTIAL_SERVICES = r"/latest/api/token|/computeMetadata/|/metadata/identity/"


def translate_error(url: str, kind: str, text: str, secrets: Iterable[str] = ()) -> Exception:
    """Return the exception to raise for an obstore error with class name `kind` and message `text`.

    The new message names `url`, and contains none of the `secrets`.
    """
    url = printable(url)
    if re.search(_CREDENTIAL_SERVICES, text):
        return NoCredentials(
            errno.EACCES,
            "No credentials were found. Set them in the environment or in storage_options, or "
            "set skip_signature if the bucket is public",
            url,
        )
    # Remove URLs and keys first, because a key may contain any of the words matched below.
    text = re.sub(r"https?://[^\s\"<]+", "...", text)
    text = re.sub(r'(?<=Object at location )\S+|(?<=path: ")[^"]*(?=",\s+source)', "...", text)
    found = re.search(r"(?:status code:|HTTP Error) (\d{3})", text)
    status = int(found[1]) if found else _STATUS_BY_ERROR_CLASS.get(kind, 0)
    if re.search("non-partial response|(Version|ETag) required", text):
        status = 501
    code = _xml_element("Code", text)
    answer = f"the server answered {status or 200} {printable(code[:60])}".rstrip()
    body = re.search(r"status code: \d{3}[^:\n]*: (\S[^\n]*)", text)
    if message := _xml_element("Message", text) or (body[1] if body and not code else ""):
        answer += f", {quoted(redact(secrets, re.sub(r'[?][^ ]+', '?...', message)))}"
    if status in (408, 429) or (status >= 500 and status != 501) or _TRANSIENT_CODES.match(code):
        return Transient(_failure_message(url, answer))
    if status in (404, 410):
        what = "bucket" if re.search("NoSuchBucket|ContainerNotFound", text) else "file"
        return FileNotFoundError(errno.ENOENT, f"No such {what}", url)
    if status in (401, 403) or code == "AccessDenied":
        cause = f"Access was denied ({answer}). Check the credentials and permissions"
        return PermissionError(errno.EACCES, cause, url)
    if cause := _cause_in(_MISCONFIGURED, text):
        return ConnectionError(_failure_message(url, cause))
    if status or code:
        refusal = Refused(f"A request for {url} was refused: {answer}.")
        refusal.status = status
        return refusal
    if "Content-Length" in text:
        return NoLength(f"The server did not send the length of {url}.")
    if kind == "InvalidPathError" or re.search("Could not parse path|InvalidPath", text):
        key = re.search(r'[Pp]ath "([^"\n]*)"', text)
        return InvalidKey(
            f"{url} has the key {quoted(key[1] if key else url)}, a part of which is empty, "
            '".", ".." or unprintable. Rename or delete that object.'
        )
    if not re.search(_TRANSPORT_ERRORS, text):
        cause = redact(secrets, text.partition("\n")[0])
        return OSError(f"A request for {url} failed: {printable(cause[:300])}")
    unreachable = _cause_in(_UNREACHABLE, text)
    timeout = "it timed out" if re.search("TimedOut|timed out", text) else None
    error = Transient(_failure_message(url, unreachable or timeout or "the connection was lost"))
    error.reached_server = not unreachable
    return error


def redact(secrets: Iterable[str], text: str) -> str:
    """Return `text` with each secret of more than three characters replaced by "..."."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "...") if len(secret) > 3 else text
    return text


def _xml_element(name: str, text: str) -> str:
    found = re.search(rf"<{name}>([^<]*)</{name}>", text)
    return found[1] if found else ""


def _cause_in(patterns: dict[str, str], text: str) -> str:
    return next((cause for pattern, cause in patterns.items() if re.search(pattern, text)), "")


def _failure_message(url: str, cause: str) -> str:
    return f"A request for {url} failed repeatedly: {cause}. Check the address and the network."
