"""Finds the API server and keeps its credentials fresh."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Self

import structlog
from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration

from handler.kube.errors import KubeError
from handler.telemetry.logs import excerpt

log = structlog.get_logger()

_RENEW_EVERY = 30.0
_RENEW_TIMEOUT = 15.0
_NO_ACCESS = "run in a pod with a service account token, or set KUBECONFIG"


class Access:
    """In a pod, its service account; elsewhere, the kubeconfig."""

    def __init__(self, configuration: Any, load: Callable[[bool], Awaitable[None]]) -> None:
        self._configuration = configuration
        self._load = load
        self._rejected = asyncio.Event()
        self.server: str = configuration.host.rstrip("/")
        self.server_name: str | None = configuration.tls_server_name
        self.proxy: str | None = configuration.proxy
        self.tls = _tls_context(configuration)

    @classmethod
    async def find(cls, kubeconfig: Path | None = None, context: str | None = None) -> Self:
        configuration = Configuration()
        in_pod = not (kubeconfig or context) and bool(os.environ.get("KUBERNETES_SERVICE_HOST"))
        has_token = await asyncio.to_thread(
            os.path.exists, config.incluster_config.SERVICE_TOKEN_FILENAME
        )
        in_pod = in_pod and (has_token or not os.environ.get("KUBECONFIG"))
        file = str(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
        loader: Any = None

        async def load(afresh: bool) -> None:  # noqa: FBT001 - a callback
            nonlocal loader
            if in_pod:
                config.load_incluster_config(
                    client_configuration=configuration, try_refresh_token=False
                )
            elif getattr(loader, "exec_plugin_expiry", None) and not afresh:
                # Runs the plugin only when its last token is about to expire.
                await loader.load_from_exec_plugin()
                configuration.api_key["BearerToken"] = loader.token
            else:
                loader = await config.load_kube_config(
                    file, context, client_configuration=configuration, persist_config=False
                )

        try:
            async with asyncio.timeout(_RENEW_TIMEOUT):
                await load(afresh=True)
            return cls(configuration, load)
        except Exception as error:  # the loaders raise whatever their files and plugins do
            source = "the pod's service account" if in_pod else f"the kubeconfig {file}"
            reason = excerpt(" ".join(str(error).split())) or type(error).__name__
            fix = _NO_ACCESS if in_pod else await asyncio.to_thread(_fix_for, file, context)
            raise KubeError(f"cannot use {source} ({reason}): {fix}") from error

    @property
    def authorization(self) -> str | None:
        header: str | None = self._configuration.api_key.get("BearerToken")
        return header.strip() if header else None

    def rejected(self) -> None:
        self._rejected.set()

    async def keep_fresh(self) -> None:
        """Runs beside the requests, so that a slow plugin holds none of them up."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._rejected.wait(), _RENEW_EVERY)
            try:
                async with asyncio.timeout(_RENEW_TIMEOUT):
                    await self._load(self._rejected.is_set())
            except Exception as error:  # noqa: BLE001 - the old token serves meanwhile
                # Its text can quote the file, token and all.
                log.warning("cannot renew the Kubernetes token", error=type(error).__name__)
            self._rejected.clear()
            await asyncio.sleep(1)


def _fix_for(file: str, context: str | None) -> str:
    try:
        document = config.kube_config.KubeConfigMerger(file).config.value
        names = sorted(each["name"] for each in document["contexts"])
    except Exception:  # noqa: BLE001 - there is no such file, or it is no kubeconfig
        return _NO_ACCESS
    chosen = context or document.get("current-context")
    if chosen in names:
        return f"mend its context {chosen}, or log in again if its credentials have expired"
    return f"choose one of its contexts: {excerpt(', '.join(names))}" if names else _NO_ACCESS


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
