"""The keyword arguments for obstore, built from `storage_options` and the environment.

obstore always reads the environment, and cannot be told to ignore a variable. So wherever a
variable could replace an explicit option, or mix with explicit credentials, it is overridden.
"""

import os
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Any

Options = Mapping[str, Any]

_PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_"}

# A request times out when the server sends nothing for a while, not because the transfer is long.
_TIMEOUTS = {"connect_timeout": "10s", "read_timeout": "30s", "timeout": "1day"}
_CLIENT_OPTIONS = frozenset(
    {
        *_TIMEOUTS,
        *("allow_http", "allow_invalid_certificates", "default_content_type", "user_agent"),
        *("http1_only", "http2_only", "http2_keep_alive_interval", "http2_keep_alive_timeout"),
        *("http2_keep_alive_while_idle", "pool_idle_timeout", "pool_max_idle_per_host"),
        *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "randomize_addresses"),
    }
)

_BACKOFF = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=5), "base": 2}
_RETRIES = {"max_retries": 1000, "retry_timeout": timedelta(minutes=2), "backoff": _BACKOFF}

_ALIASES = {
    "endpoint_url": "endpoint",
    "session_token": "token",
    "bearer_token": "token",
    "service_account_path": "service_account",
    "access_key": "account_key",
    "master_key": "account_key",
    "sas_token": "sas_key",
}

# Each store's ways to authenticate, in the order in which obstore prefers them.
_CREDENTIALS = {
    "s3": ("access_key_id", "web_identity_token_file"),
    "gs": ("token", "service_account", "service_account_key", "application_credentials"),
    "az": ("token", "account_key", "federated_token_file", "client_secret", "sas_key"),
}


def environment_for(root: str) -> dict[str, str]:
    """Return the environment variables that configure the store at `root`. HTTP has none."""
    prefix = _PREFIXES.get(root.partition(":")[0], "").upper()
    return {name: os.environ[name] for name in os.environ if prefix and name.startswith(prefix)}


def retry_config(options: Options) -> dict[str, Any]:
    """Return the default retry settings, updated with the `retry_config` in `options`."""
    given = dict(options.get("retry_config") or {})
    return _RETRIES | given | {"backoff": _BACKOFF | dict(given.get("backoff") or {})}


def store_keywords(
    root: str, options: Options, environment: Options, timeouts: Options
) -> dict[str, Any]:
    """Return the keyword arguments for obstore's `from_url`, except `retry_config`."""
    scheme = root.partition(":")[0]
    keywords = {**(options.get("config") or {}), **options}
    for name in ("config", "retry_config", "client_options"):
        keywords.pop(name, None)
    given, inherited = _normalized(scheme, keywords), _normalized(scheme, environment)
    client = {**_TIMEOUTS, **timeouts}
    if any(text.startswith("http://") for text in strings_in([root, keywords, environment])):
        client["allow_http"] = True
    client |= {name: value for name, value in inherited.items() if name in _CLIENT_OPTIONS}
    keywords["client_options"] = client | dict(options.get("client_options") or {})
    defaults = _explicit_credentials(scheme, given, inherited)
    if scheme == "s3":
        defaults["disable_bulk_delete"] = True  # a bulk delete reports denial with status 200
        if "endpoint" in given and "endpoint_url_s3" not in given:
            keywords["aws_endpoint_url_s3"] = given["endpoint"]
    return keywords | {name: value for name, value in defaults.items() if name not in given}


def _normalized(scheme: str, settings: Options) -> dict[str, Any]:
    """Return the settings under canonical names. obstore accepts any case, prefixes and aliases."""
    prefix = _PREFIXES.get(scheme, "")
    names = (name.lower().removeprefix(prefix).removeprefix("storage_") for name in settings)
    return {_ALIASES.get(n, n): value for n, value in zip(names, settings.values(), strict=True)}


def _explicit_credentials(scheme: str, given: Options, inherited: Options) -> dict[str, Any]:
    """Return the keywords that make obstore use only the credentials in `storage_options`.

    `given` holds those options, and `inherited` holds the settings from the environment.
    """
    kinds = _CREDENTIALS.get(scheme, ())
    kind = next((kind for kind in ("credential_provider", *kinds) if given.get(kind)), None)
    if kind is None:
        return {}
    keywords: dict[str, Any] = {"skip_signature": False} if "skip_signature" in inherited else {}
    preferred = [x for x in kinds[: kinds.index(kind)] if x in inherited] if kind in kinds else []
    fixed = None
    if kind == "access_key_id" and "token" in inherited and "secret_access_key" in given:
        fixed = {name: given.get(name) for name in (kind, "secret_access_key", "token")}
    elif preferred and kind in ("account_key", "sas_key"):
        fixed = {"access_key" if kind == "account_key" else "sas_token": given[kind]}
    elif preferred:
        raise ValueError(
            f"storage_options has {kind}, and the environment has {preferred[0]}, which would be "
            "used instead. Unset that variable, or pass a credential_provider."
        )
    if fixed is not None:
        keywords["credential_provider"] = partial(dict, fixed, expires_at=None)
    return keywords


def unsigned_url(root: str, key: str, options: Options, environment: Options) -> str | None:
    """Return the HTTP URL of an object for an unsigned request, or None if it must be signed."""
    scheme, _, bucket = root.partition("://")
    if scheme not in _PREFIXES:
        base, mark, query = root.partition("?")
        return f"{base.rstrip('/')}/{key}{mark}{query}" if key else root
    found = _normalized(scheme, {**environment, **(options.get("config") or {}), **options})
    if str(found.get("skip_signature")).lower() not in ("true", "1", "yes", "on"):
        return None
    region = found.get("region") or found.get("default_region") or "us-east-1"
    default = "storage.googleapis.com" if scheme == "gs" else f"s3.{region}.amazonaws.com"
    endpoints = [_normalized(scheme, options).get("endpoint")]
    endpoints += [found.get(name) for name in ("endpoint_url_s3", "endpoint", "base_url")]
    return f"{next(filter(None, endpoints), f'https://{default}').rstrip('/')}/{bucket}/{key}"


def strings_in(value: Any) -> list[str]:
    """Return all the strings among the values of nested mappings and lists."""
    if isinstance(value, Mapping | list):
        inner = value.values() if isinstance(value, Mapping) else value
        return [text for each in inner for text in strings_in(each)]
    return [value] if isinstance(value, str) else []


def with_headers(options: Options, headers: Mapping[str, str]) -> Options:
    """Return a copy of `options` that also sends `headers` with every request.

    obstore drops the Authorization header when it is redirected to another host.
    """
    settings = dict(options.get("client_options") or {})
    merged = {**headers, **settings.get("default_headers", {})}
    return {**options, "client_options": settings | {"default_headers": merged}}
