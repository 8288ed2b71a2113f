"""Finds the API server and keeps its credentials fresh."""

import asyncio
import os
import ssl
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Self

from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration

from handler.kube.errors import KubeError

_RENEW_EVERY = 30.0
_RENEW_TIMEOUT = 15.0


class Access:
    """In a pod, its service account; elsewhere, the kubeconfig."""

    def __init__(self, configuration: Any, load: Callable[[], Awaitable[None]]) -> None:
        self._configuration = configuration
        self._load = load
        self._loaded = time.monotonic()
        self._lock = asyncio.Lock()
        self.server: str = configuration.host.rstrip("/")
        self.server_name: str | None = configuration.tls_server_name
        self.proxy: str | None = configuration.proxy
        self.tls = _tls_context(configuration)

    @classmethod
    async def find(cls, kubeconfig: Path | None = None) -> Self:
        configuration = Configuration()
        in_pod = kubeconfig is None and bool(os.environ.get("KUBERNETES_SERVICE_HOST"))
        has_token = await asyncio.to_thread(
            os.path.exists, config.incluster_config.SERVICE_TOKEN_FILENAME
        )
        in_pod = in_pod and (has_token or not os.environ.get("KUBECONFIG"))
        file = str(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
        loader: Any = None

        async def load() -> None:
            nonlocal loader
            if in_pod:
                config.load_incluster_config(
                    client_configuration=configuration, try_refresh_token=False
                )
            elif getattr(loader, "exec_plugin_expiry", None):
                # Runs the plugin only when its last token is about to expire.
                await loader.load_from_exec_plugin()
                configuration.api_key["BearerToken"] = loader.token
            else:
                loader = await config.load_kube_config(
                    file, client_configuration=configuration, persist_config=False
                )

        try:
            async with asyncio.timeout(_RENEW_TIMEOUT):
                await load()
            return cls(configuration, load)
        except Exception as error:  # the loaders raise whatever their files and plugins do
            source = "the pod's service account" if in_pod else f"the kubeconfig {file}"
            reason = " ".join(str(error).split())[:200] or type(error).__name__
            raise KubeError(
                f"cannot use {source} ({reason}): run in a pod with a service account token, "
                "or set KUBECONFIG"
            ) from error

    async def authorization(self) -> str | None:
        """The header's value. While one caller renews it, the others use the last one."""
        if time.monotonic() - self._loaded > _RENEW_EVERY and not self._lock.locked():
            async with self._lock:
                try:
                    async with asyncio.timeout(_RENEW_TIMEOUT):
                        await self._load()
                except Exception:  # noqa: BLE001, S110 - the old token serves until a 401 says why
                    pass
                self._loaded = time.monotonic()
        header: str | None = self._configuration.api_key.get("BearerToken")
        return header.strip() if header else None

    def rejected(self) -> None:
        """Renew at the next request, but no more than once a second."""
        self._loaded = min(self._loaded, time.monotonic() - _RENEW_EVERY + 1)


def _tls_context(configuration: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
    # Python 3.13 turns this on, and the authorities of many older clusters fail it.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if configuration.cert_file:
        context.load_cert_chain(configuration.cert_file, configuration.key_file)
    if not configuration.verify_ssl:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
