"""Who may call the server."""

import hmac
import ipaddress
import re
from collections.abc import Mapping

from ortcore.errors import InvalidArgument
from ortcore_serve.errors import Forbidden, Unauthenticated, quoted
from ortcore_serve.options import ServerOptions

_AUTHORITY = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::\d*)?")
_MAX_HOSTS_REMEMBERED = 64


class Guard:
    """Demands the token. Where there is none, it keeps web pages out.

    Any page that the user opens can post to a local port, and can read the answers once it has
    pointed its own host name there (DNS rebinding). It cannot forge `Origin` or `Host`.
    """

    def __init__(self, options: ServerOptions, *, is_loopback: bool) -> None:
        if not (is_loopback or options.token or options.no_auth):
            raise InvalidArgument(
                f"Other machines can reach {options.host!r}. Set ORTCORE_TOKEN to a secret that "
                "clients must send, or pass --no-auth to let anyone in."
            )
        if not re.fullmatch(r"[!-~]*", options.token):
            raise InvalidArgument("ORTCORE_TOKEN must be printable ASCII, with no spaces.")
        self._token = options.token.encode()
        self._is_loopback = is_loopback
        self._names = {name.lower() for name in ("localhost", options.host, *options.allow_host)}
        self._good_hosts: set[bytes] = set()

    def check(self, headers: Mapping[bytes, bytes], *, is_probe: bool = False) -> None:
        """Health probes need no token, since orchestrators send none."""
        if not self._token:
            self._check_host(headers.get(b"host", b""))
            _check_origin(headers)
        elif not is_probe:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), self._token):
                raise Unauthenticated("Send the server's token as `Authorization: Bearer TOKEN`.")

    def _check_host(self, header: bytes) -> None:
        if not header or header in self._good_hosts:  # A browser always names the host.
            return
        authority = header.decode("latin-1")
        match = _AUTHORITY.fullmatch(authority.lower())
        if not (match and self._is_ours(match[1] or match[2])):
            raise Forbidden(
                f"Without a token, the server does not answer to the host {quoted(authority)}. "
                "Start it with ORTCORE_TOKEN, or with --allow-host."
            )
        if len(self._good_hosts) < _MAX_HOSTS_REMEMBERED:
            self._good_hosts.add(header)

    def _is_ours(self, host: str) -> bool:
        if host in self._names:
            return True
        try:  # An address cannot be rebound.
            return ipaddress.ip_address(host).is_loopback or not self._is_loopback
        except ValueError:
            return False


def _check_origin(headers: Mapping[bytes, bytes]) -> None:
    page = headers.get(b"origin", headers.get(b"referer"))
    is_foreign = page is not None and page.split(b"/")[2:3] != [headers.get(b"host")]
    if is_foreign or headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin"):
        raise Forbidden("Without a token, the server refuses requests from other sites' pages.")
