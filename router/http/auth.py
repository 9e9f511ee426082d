"""Authentication: API keys and the admin key."""

import ipaddress
import logging
from contextlib import suppress
from hmac import compare_digest
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request

from baton.router.errors import ApiError
from baton.router.http.key_file import parse_keys
from baton.router.settings import AccessSettings
from baton.router.tenancy import ANYONE, Caller, digest_of
from baton.runtime.isolation.tenants import TENANT
from baton.runtime.startup import StartupError

log = logging.getLogger(__name__)

MAX_PROBLEMS_LOGGED = 20
_FORWARDED = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


def _bearer(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


class AccessControl:
    def __init__(self, settings: AccessSettings, bind_host: str) -> None:
        self._settings = settings
        self._on_loopback = is_loopback(bind_host)
        self._fixed = {caller.digest: caller for caller in map(Caller.of, settings.api_key)}
        self._file = Path(settings.api_key_file).expanduser() if settings.api_key_file else None
        self._file_version: object = None
        self._problem: str | None = None
        self._from_file: dict[bytes, Caller] = {}
        self.is_open = not (self._fixed or self._file)
        if settings.max_requests_per_key and self.is_open:
            raise StartupError("--max-requests-per-key needs keys; give --api-key or --api-key-file")
        if problem := self._read_file():
            raise StartupError(f"cannot use --api-key-file {self._file}: {problem}")

    def _read_file(self) -> str | None:
        """Reads the file if it has changed, and returns what is newly wrong with it."""
        if self._file is None:
            return None
        earlier, self._problem = self._problem, None
        try:
            status = self._file.stat()
            version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if version != self._file_version:
                callers, problems = parse_keys(self._file.read_bytes())
                if problems and not callers and self._file_version is None:
                    return f"it has no key; {problems[0]}"
                for problem in problems[:MAX_PROBLEMS_LOGGED]:
                    log.error("in %s, %s", self._file, problem)
                self._from_file, self._file_version = {caller.digest: caller for caller in callers}, version
        except OSError as error:
            self._problem = error.strerror
        return None if self._problem == earlier else self._problem

    def caller(self, headers: Headers) -> Caller:
        """Checks the request's API key. From here on, the request's work is charged to that key's tenant."""
        if self.is_open:
            return ANYONE
        if problem := self._read_file():
            log.error("keeping the earlier keys, because %s cannot be used: %s", self._file, problem)
        for key in (_bearer(headers), headers.get("x-api-key", "").strip()):
            digest = digest_of(key)  # looking up a digest tells nothing of a key through its timing
            if caller := self._from_file.get(digest) or self._fixed.get(digest):
                TENANT.set(caller.tenant)
                return caller
        message = "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(401, message, code="invalid_api_key")

    def limit_of(self, caller: Caller) -> int | None:
        """Returns the most requests that the caller's tenant may have at once."""
        return caller.limit or self._settings.max_requests_per_key

    def require_admin(self, request: Request) -> None:
        if refusal := self.admin_refusal(request):
            raise refusal

    def admin_refusal(self, request: Request) -> ApiError | None:
        if key := (self._settings.admin_key or "").strip():
            if compare_digest(digest_of(_bearer(request.headers)), digest_of(key)):
                return None
            return ApiError(401, "Send the admin key, as `Authorization: Bearer KEY`.", code="invalid_admin_key")
        if not self.is_open:
            message = "This router has API keys, so this route needs an admin key; start the router with --admin-key."
        elif not self._on_loopback or _is_forwarded(request) or not _is_same_site(request.headers):
            message = "This route works only on a loopback address, and not through a proxy or for other sites; "
            message += "or set --admin-key."
        else:
            return None
        return ApiError(403, message, code="admin_key_required")


def _is_forwarded(request: Request) -> bool:
    """Whether a proxy sent the request. By default nginx adds no header, but it speaks HTTP/1.0, unlike clients."""
    return request.scope["http_version"] == "1.0" or any(name in request.headers for name in _FORWARDED)


def _is_same_site(headers: Headers) -> bool:
    """A page on another site can reach loopback too: directly, or under its own name (DNS rebinding)."""
    host = headers.get("host", "localhost")
    try:
        origin = urlsplit(headers.get("origin", f"//{host}")).netloc
        named_locally = is_loopback(urlsplit(f"//{host}").hostname)
    except ValueError:
        return False
    return named_locally and origin == host and headers.get("sec-fetch-site", "none") in ("none", "same-origin")
