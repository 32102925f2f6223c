"""Calls a server's HTTP API: finds it, logs in, repeats what is safe to repeat, and types errors."""

import base64
import functools
import json
import logging
import os
import re
import ssl
import time
from typing import Any, ClassVar, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import h11

from ._errors import BY_CODE, Error, Unavailable
from ._http import NotSent, Pool, Request
from ._steps import Sleep, Steps
from ._times import Duration, seconds

log = logging.getLogger("millpond")

DEFAULT_URL = "http://localhost:1337"
# The server remembers an `Idempotency-Key` for two minutes. These two limits keep all the tries of
# one send well inside that.
_TIMEOUT = 30
_LONGEST_RETRY_FOR = 60
_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 1.0
# With these errors the server has done nothing, so any call can be repeated.
_NOT_DONE = ("overloaded", "too_slow")

_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def to_json(value: object) -> str:
    return _encoder.encode(value)


def path(*parts: str) -> str:
    """Returns the path under /api that has these parts, each of which may be any name."""
    return "/api/" + "/".join(quote(part, safe="") for part in parts)


class Login(NamedTuple):
    """Where a server is, and what it takes to be let in."""

    url: str
    token: str | None
    ca_cert: str | None


class Server:
    """The way to one server. It reads the environment at its first call, and not on import."""

    stand_in: ClassVar["Server | None"] = None
    """While a test sets this, every call of the process goes there instead."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        ca_cert: str | os.PathLike[str] | None = None,
        retry_for: Duration = 10,
    ) -> None:
        self._given = url, token, ca_cert
        self.retry_for = seconds("retry_for", retry_for)
        if self.retry_for > _LONGEST_RETRY_FOR:
            raise ValueError(
                f"`retry_for` is {retry_for!r}; use a minute at most, since the server recognises "
                "a repeated send only for so long"
            )
        self.database_id: str | None = None
        """What the server has last said of its database. See `_transactions`."""

    @property
    def actual(self) -> "Server":
        return Server.stand_in or self

    @functools.cached_property
    def login(self) -> Login:
        url, token, ca_cert = self._given
        return Login(
            (url or os.environ.get("MILLPOND_URL") or DEFAULT_URL).strip(),
            (token or os.environ.get("MILLPOND_TOKEN", "")).strip() or None,
            os.fspath(ca_cert or os.environ.get("MILLPOND_CA_CERT", "")) or None,
        )

    @functools.cached_property
    def endpoint(self) -> "Endpoint":
        return Endpoint(self.login)

    def takes_connections(self) -> bool:
        """Returns whether what is given a `conn` goes through that. Only a stand-in says no."""
        return True

    def has_workers(self) -> bool:
        """Returns whether a job can end while the caller waits. Only a stand-in says no."""
        return True

    def note_sent(self, queue: str, id: str, meant_for: "Server") -> None:
        """Lets a stand-in know which jobs were sent, in which order, and by which app."""

    def close(self) -> None:
        if "endpoint" in vars(self):
            self.endpoint.pool.close()

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        wait: float = 0,
        timeout: float = _TIMEOUT,
        is_repeatable: bool = True,
        idempotency_key: str | None = None,
        retry_for: float | None = None,
    ) -> Steps[Any]:
        """Makes a call, and returns its reply's JSON. A `body` of bytes is JSON already.

        `wait` is how long the server may take on purpose, and `timeout` how much longer. A call
        that is not repeatable is tried again only if the server has certainly not carried it out.
        """
        endpoint = self.actual.endpoint
        request = endpoint.request(method, path, body, wait + timeout, idempotency_key)
        retry_for = self.retry_for if retry_for is None else retry_for
        give_up_at, pause, may_be_done = None, _FIRST_PAUSE, False
        while True:
            try:
                status, text = yield request
            except OSError as error:
                if isinstance(error.__cause__, ssl.SSLCertVerificationError):
                    raise Error(
                        f"the certificate of {endpoint} is not trusted ({error}); name the "
                        "certificate of its issuer in MILLPOND_CA_CERT"
                    ) from None
                if getattr(error.__cause__, "reason", None) == "WRONG_VERSION_NUMBER":
                    raise Error(
                        f"{endpoint} does not speak TLS; begin its URL with http://"
                    ) from None
                may_be_done |= not isinstance(error, NotSent)
                cause = f"cannot reach {endpoint} ({error}); start `millpond serve`, or set "
                cause += "MILLPOND_URL to where it runs"
            else:
                code, reply = _read(endpoint, status, text)
                if code is None:
                    return reply
                if (kind := BY_CODE.get(code, Error)) is not Unavailable:
                    hint = ". Set MILLPOND_TOKEN, or pass `token`" * (code == "unauthorized")
                    raise kind(reply + hint)
                may_be_done |= code not in _NOT_DONE
                cause = reply

            now = time.monotonic()
            is_first, give_up_at = give_up_at is None, give_up_at or now + retry_for
            if now >= give_up_at or (may_be_done and not is_repeatable):
                doubt = ". The call may have taken effect" * (may_be_done and method != "GET")
                raise Unavailable(cause + doubt)
            if is_first:
                log.warning("%s. Trying again for %.3g s", cause, retry_for)
            yield Sleep(min(pause, give_up_at - now))
            pause = min(2 * pause, _LONGEST_PAUSE)


class Endpoint:
    """A server's URL, taken apart. It is shown without its password."""

    def __init__(self, login: Login) -> None:
        url = urlsplit(login.url)
        if url.scheme not in ("http", "https") or not url.hostname:
            # A password can stand before an "@", or in a connection string's pairs.
            shown = re.sub(r".*@|\S*=.*", "…", login.url, flags=re.DOTALL)
            raise ValueError(
                f"millpond's URL ({shown!r}) has to be that of a server, such as {DEFAULT_URL}; run "
                "`millpond serve` on your directory or database, and give its address"
            )
        is_tls = url.scheme == "https"
        tls = ssl.create_default_context(cafile=login.ca_cert) if is_tls else None
        self.pool = Pool(url.hostname, url.port or (443 if is_tls else 80), tls)
        host = url.netloc.rpartition("@")[2]
        self._prefix = url.path.rstrip("/")
        self._shown = f"{url.scheme}://{host}{self._prefix}"
        self._headers = [("Host", host), ("Content-Type", "application/json")]
        if url.username:
            pair = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
            self._headers.append(("Authorization", f"Basic {base64.b64encode(pair).decode()}"))
        elif login.token:
            if not (login.token.isascii() and login.token.isprintable()):
                raise ValueError("millpond's token has characters that no token has; copy it again")
            self._headers.append(("Authorization", f"Bearer {login.token}"))

    def __str__(self) -> str:
        return self._shown

    def request(
        self, method: str, path: str, body: object, timeout: float, idempotency_key: str | None
    ) -> Request:
        if not isinstance(body, bytes):
            body = b"" if body is None else to_json(body).encode()
        headers = [*self._headers, ("Content-Length", str(len(body)))]
        if idempotency_key:
            headers.append(("Idempotency-Key", idempotency_key))
        head = h11.Request(method=method, target=self._prefix + path, headers=headers)
        return Request(self.pool, head, body, timeout)


def _read(endpoint: Endpoint, status: int, text: bytes) -> tuple[str | None, Any]:
    """Returns None and a reply's JSON, or else an error's code and its message."""
    try:
        reply = json.loads(text)
        return (
            (None, reply) if status == 200 else (reply["error"]["code"], reply["error"]["message"])
        )
    except (ValueError, LookupError, TypeError):
        # The reply is not millpond's. A proxy answers like this while the server is away.
        code = "unavailable" if status >= 500 or status == 429 else "unknown"
        return code, f"{endpoint} answers with status {status}, but not as millpond does"
