"""Choosing the proxy, if any, through which a provider is reached.

httpx could choose by itself, but it would not say which variable it followed, it sends loopback to the proxy, and it
fails on a proxy that it does not support even when that one is not to be used.
"""

import base64
import os
import re
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network

import httpx

from dawam.session.errors import UsageError

_SCHEMES = {"http": "http", "https": "https", "socks5": "socks5", "socks5h": "socks5h", "socks": "socks5"}
"""Desktop proxy settings write `socks` for SOCKS5."""
_THIS_MACHINE = "localhost,127.0.0.0/8,::1,0.0.0.0,::"


@dataclass(frozen=True)
class Proxy:
    url: httpx.URL = field(repr=False)
    variable: str

    def scrub(self, message: str) -> str:
        """A proxy's error page may repeat the credentials that it was sent, in any of their forms."""
        if not self.url.userinfo:
            return message
        plain, written = f"{self.url.username}:{self.url.password}", self.url.userinfo.decode()
        forms = [base64.b64encode(plain.encode()).decode(), plain, written, self.url.password, self.url.username]
        return re.sub(rf"(?<!\w)({'|'.join(re.escape(form) for form in forms if form)})(?!\w)", "[redacted]", message)


def proxy_for(url: httpx.URL) -> Proxy | None:
    """The proxy that the environment sets for this URL. Errors never show its address, which may hold a password."""
    proxies = urllib.request.getproxies()
    scheme = next((name for name in (url.scheme, "all") if proxies.get(name, "").strip()), None)
    if scheme is None or any(_covers(entry, url) for entry in f"{_THIS_MACHINE},{proxies.get('no', '')}".split(",")):
        return None
    spellings = (name for name in os.environ if name.lower() == f"{scheme}_proxy" and os.environ[name])
    variable = max(spellings, default="the system's proxy setting")  # As in urllib, lower case wins.
    address = proxies[scheme].strip()
    with suppress(httpx.InvalidURL, KeyError, ValueError):
        proxy = httpx.URL(address if "://" in address else f"http://{address}")
        if proxy.host and 0 <= (proxy.port or 0) < 65536:
            return Proxy(proxy.copy_with(scheme=_SCHEMES[proxy.scheme]), variable)
    raise UsageError(f"{variable} on the worker must be an http, https or socks5 address, as in http://proxy:3128")


def _covers(entry: str, url: httpx.URL) -> bool:
    """An entry of `no_proxy` is `*`, an IP address or range, or a domain with its subdomains and perhaps a port."""
    entry = entry.strip().lower().rpartition("://")[2]
    with suppress(ValueError):
        return ip_address(url.host) in ip_network(entry.strip("[]"), strict=False)
    host, domain = url.host.rstrip("."), entry.lstrip("*.").replace("[", "").replace("]", "")
    port = url.port or (443 if url.scheme == "https" else 80)
    return entry == "*" or any(f".{name}".endswith(f".{domain}") for name in (host, f"{host}:{port}"))
