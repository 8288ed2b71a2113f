"""One attempt at a post.

The URL, the headers and the proxy are secrets. The HTTP client's errors quote them and a receiver's
answer may echo them, so a failure is told only in words that stand in this file.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from handler import __version__
from handler.core.times import read_time
from handler.settings.webhooks import WebhookSettings, read_headers, read_url_file

_SLACK_ERRORS = frozenset(
    {
        "action_prohibited",
        "channel_is_archived",
        "channel_not_found",
        "invalid_blocks",
        "invalid_payload",
        "invalid_token",
        "no_active_hooks",
        "no_service",
        "no_team",
        "no_text",
        "team_disabled",
    }
)
# The first that applies.
_TROUBLES: tuple[tuple[type[Exception], str], ...] = (
    (TimeoutError, "no answer in time"),
    (aiohttp.ClientConnectorCertificateError, "the certificate is not trusted"),
    (aiohttp.ClientSSLError, "the TLS handshake failed"),
    (aiohttp.ClientConnectorDNSError, "the host's name does not resolve"),
    (aiohttp.ClientProxyConnectionError, "cannot connect to the proxy"),
    (aiohttp.ClientConnectorError, "cannot connect"),
    (aiohttp.ClientResponseError, "the answer is not HTTP"),
    (Exception, "the connection broke"),
)


class PostError(Exception):
    def __init__(self, why: str, *, passing: bool, retry_after: float | None = None) -> None:
        super().__init__(why)
        self.passing = passing
        self.retry_after = retry_after


class Receiver:
    def __init__(self, settings: WebhookSettings, *, environment_proxy: bool = True) -> None:
        self._settings = settings
        self._environment_proxy = environment_proxy
        given = settings.webhook_headers
        self._headers = {
            "content-type": "application/json",
            "user-agent": f"spot-handler/{__version__}",
            **read_headers(given.get_secret_value() if given else ""),
        }

    async def post(self, body: bytes) -> None:
        try:
            async with asyncio.timeout(self._settings.webhook_timeout), self._sent(body) as answer:
                refusal = None if 200 <= answer.status < 300 else await _refusal(answer)
        except Exception as error:  # noqa: BLE001 - no post is worth the daemon, or a traceback
            raise _in_our_words(error) from None
        if refusal:
            raise refusal

    @asynccontextmanager
    async def _sent(self, body: bytes) -> AsyncIterator[aiohttp.ClientResponse]:
        # As it was typed: some receivers sign the query's own encoding.
        url = URL(await self._url(), encoded=True)
        if "authorization" in self._headers:
            url = url.with_user(None)
        # Posts are rare, and a connection that was kept would often be dead by the next.
        async with (
            aiohttp.ClientSession() as session,
            session.post(
                url,
                data=body,
                headers=self._headers,
                proxy=self._proxy(url),
                # A redirect would hand the headers to another host, or turn the post into a GET.
                allow_redirects=False,
            ) as answer,
        ):
            yield answer

    async def _url(self) -> str:
        url, file = self._settings.webhook_url, self._settings.webhook_url_file
        if file is None:
            return url.get_secret_value() if url else ""
        try:
            return await asyncio.to_thread(read_url_file, file)
        except ValueError as error:
            raise PostError(f"the URL's file: {error}", passing=True) from None

    def _proxy(self, url: URL) -> str | None:
        if self._settings.webhook_proxy:
            return self._settings.webhook_proxy.get_secret_value()
        if not self._environment_proxy or proxy_bypass(f"{url.host}:{url.port}"):
            return None
        proxy = getproxies().get(url.scheme)
        return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _in_our_words(error: Exception) -> PostError:
    if isinstance(error, PostError):
        return error
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return PostError(f"the proxy answered {error.status}", passing=_may_pass(error.status))
    # A certificate's error is both.
    if isinstance(error, ValueError) and not isinstance(error, OSError):
        return PostError("the URL, headers or proxy cannot be used", passing=False)
    why = next(words for kind, words in _TROUBLES if isinstance(error, kind))
    if why.startswith("cannot connect") and (number := getattr(error, "errno", None)):
        why += f": {os.strerror(number)}"
    return PostError(why, passing=True)


def _may_pass(status: int) -> bool:
    return status in {408, 425, 429} or status >= 500


async def _refusal(answer: aiohttp.ClientResponse) -> PostError:
    why = f"the receiver answered {answer.status}"
    if 300 <= answer.status < 400:
        why += ": redirects are not followed, so give the final URL"
    elif not _may_pass(answer.status):
        code = (await answer.content.read(64)).decode(errors="replace").strip()
        why += f" {code}" if code in _SLACK_ERRORS else ""
    wait = _seconds_asked(answer.headers.get("Retry-After", "").strip())
    return PostError(why, passing=_may_pass(answer.status), retry_after=wait)


def _seconds_asked(retry_after: str) -> float | None:
    if retry_after.replace(".", "", 1).isdecimal():
        return float(retry_after)
    try:
        return max(0, read_time(retry_after) - time.time())
    except ValueError:
        return None
