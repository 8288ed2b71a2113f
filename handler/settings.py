"""The daemon's settings: read once from flags and SPOT_HANDLER_* variables, and checked."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from handler.core.policy import Policy, RebalanceAction
from handler.core.selector import Selector
from handler.core.times import read_duration

PREFIX = "SPOT_HANDLER_"
# What Kubernetes injects beside a Service named spot-handler or spot-handler-*, and the lab's own.
_NOT_SETTINGS = re.compile(r"(.*_)?(SERVICE_(HOST|PORT.*)|PORT_\d+_(TCP|UDP|SCTP).*)|LAB_.*")
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")


class SettingsError(Exception):
    """One line that names the setting and the fix."""


def _duration(value: Any) -> Any:
    return read_duration(value) if isinstance(value, str) else value


def _names(value: Any) -> Any:
    return tuple(re.findall(r"""[^\s,;\[\]"']+""", value)) if isinstance(value, str) else value


def _leads(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [re.split("[=:]", pair) for pair in re.sub(r"""[{}"']""", "", value).split(",") if pair]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("write CODE=duration, with commas between entries")
    return {code.strip().upper(): lead for code, lead in pairs}


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _selector(text: str) -> str:
    Selector.parse(text)
    return text


def _queue_url(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in {"http", "https"} or not url.hostname or not url.path.strip("/"):
        raise ValueError(
            "give the queue's URL, not its name or ARN: "
            "https://sqs.REGION.amazonaws.com/ACCOUNT/NAME"
        )
    return text.rstrip("/")


def _http_url(text: str) -> str:
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.scheme not in {"http", "https"} or not url.hostname:
        raise ValueError("give a URL such as https://consul-server.consul:8501")
    return url.geturl().rstrip("/")


Duration = Annotated[
    float,
    BeforeValidator(_duration),
    Field(ge=0, le=30 * 86400),
    WithJsonSchema({"type": ["number", "string"]}),
]
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
LabelSelector = Annotated[str, AfterValidator(_selector)]
HttpUrl = Annotated[str, AfterValidator(_http_url)]
Percent = Annotated[
    int, BeforeValidator(lambda value: str(value).removesuffix("%")), Field(ge=1, le=100)
]
_DEFAULT = Policy()


class Settings(BaseSettings):
    """Build one with `load_settings`, which gives errors that a person can act on."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_ignore_empty=True,
        enable_decoding=False,
        frozen=True,
        use_attribute_docstrings=True,
    )

    queue_url: Annotated[str, AfterValidator(_queue_url)]
    """The SQS queue that AWS's notices arrive on."""
    queue_shared: bool = False
    """Other clusters read this queue too: hand their messages back instead of deleting them."""
    cluster_name: str = ""
    """An instance with no Node is ours if it is tagged kubernetes.io/cluster/<this name>."""
    owner_tag: str = ""
    """Another tag, as key or key=value, that proves an instance with no Node to be ours."""
    node_selector: LabelSelector = ""
    """Handle only the Nodes that this label selector matches."""
    paused: bool = False
    """Evict nothing. Nodes are still marked and hooks are still held."""

    margin: Annotated[Duration, Field(le=60)] = _DEFAULT.margin
    """Time kept spare before a deadline. It grows with the backlog of evictions."""
    dead_kubelet_wait: Annotated[Duration, Field(ge=1)] = _DEFAULT.dead_kubelet_wait
    """How long to wait for the pods of a node that is not Ready."""
    eviction_concurrency: Annotated[int, Field(ge=1, le=512)] = 32
    """The most evictions in flight at once, over all nodes."""
    exclude_from_load_balancers: bool = _DEFAULT.exclude_from_load_balancers
    """Label a draining node so that load-balancer controllers take it out."""

    hook_names: Names = ()
    """The lifecycle hooks to handle. Empty means all but those of EKS managed node groups."""
    hook_hold: Duration | None = _DEFAULT.hook_hold
    """The longest that a terminate hook is held. Unset means the hook's global timeout."""
    launch_hooks: bool = False
    """Also handle launch hooks, completing each once its Node is Ready."""
    launch_hold: Annotated[Duration, Field(ge=1)] = 1800
    """How long to hold a launch hook. After that the hook's own default result applies."""

    stop_agents: bool = _DEFAULT.stop_agents
    """Stop DaemonSet agents after the workloads. When off, only those that opt in are stopped."""
    agent_stop_selector: LabelSelector = ""
    """DaemonSet pods with these labels are stopped."""
    agent_keep_selector: LabelSelector = ""
    """DaemonSet pods with these labels are left running. It wins over the stop selector."""
    fence_namespaces: Names = ()
    """The namespaces that the fence covers. The chart sets it from fence.namespaces."""
    final_sweep: bool = _DEFAULT.final_sweep
    """End a forced termination with a NoExecute taint, for whatever does not tolerate it."""
    follow_autoscalers: bool = _DEFAULT.follow_autoscalers
    """Stop the agents of a node that Karpenter or Cluster Autoscaler is removing."""

    rebalance: Annotated[RebalanceAction, BeforeValidator(_lower)] = _DEFAULT.rebalance
    """What a rebalance recommendation does. A node's spot-handler/rebalance label wins."""
    rebalance_selector: LabelSelector = ""
    """Recommendations for nodes that this label selector does not match are ignored."""
    rebalance_expiry: Annotated[Duration, Field(ge=1)] = _DEFAULT.rebalance_expiry
    """How long after a recommendation its marks are removed."""
    rebalance_max_percent: Percent = _DEFAULT.rebalance_max_percent
    """The share of nodes that recommendations may mark at once; at least one node."""
    rebalance_storm_percent: Percent = _DEFAULT.rebalance_storm_percent
    """With recommendations for more than this share of nodes, and five or more, none starts."""
    rebalance_interval: Duration = _DEFAULT.rebalance_interval
    """The least time between the starts of two such drains."""
    rebalance_min_node_age: Duration = _DEFAULT.rebalance_min_node_age
    """A recommendation waits until its node is this old."""

    maintenance_lead: Duration = _DEFAULT.maintenance_lead
    """How long before a maintenance window the drain begins."""
    maintenance_leads: Annotated[dict[str, Duration], BeforeValidator(_leads)] = {}
    """Leads for single event codes, such as AWS_EC2_INSTANCE_RETIREMENT_SCHEDULED=24h."""

    consul_address: HttpUrl | None = None
    """Consul's HTTP API. If set, a member that failed to leave is forced to once it is down."""
    consul_token: SecretStr | None = None
    """An ACL token with operator:write and node:read."""
    consul_token_file: Path | None = None
    """A file with that token, read at each use."""
    consul_ca_file: Path | None = None
    """The certificate authority of Consul's API."""
    consul_cert_file: Path | None = None
    """A client certificate for Consul's API."""
    consul_key_file: Path | None = None
    """That certificate's key."""

    http_host: str = ""
    """The address to serve /metrics, /healthz and /readyz on. Empty means every address."""
    http_port: Annotated[int, Field(ge=1, le=65535)] = 9092
    """The port to serve them on."""
    log_format: Annotated[Literal["auto", "json", "console"], BeforeValidator(_lower)] = "auto"
    """With auto, logs are for reading on a terminal and JSON elsewhere."""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = (
        "info"
    )
    """The least severe level that is logged."""

    namespace: str = "kube-system"
    """Where the Lease and this pod are. The chart sets it."""
    pod_name: str = ""
    """This replica's pod, which is evicted last. The chart sets it."""
    node_name: str = ""
    """This replica's node. The chart sets it."""

    @model_validator(mode="before")
    @classmethod
    def _trim(cls, values: dict[str, Any]) -> dict[str, Any]:
        # Values pasted into YAML or read from a Secret often end in a newline.
        trimmed = {k: v.strip() if isinstance(v, str) else v for k, v in values.items()}
        return {name: value for name, value in trimmed.items() if value != ""}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        leads = {"maintenance_lead": self.maintenance_lead, "hook_hold": self.hook_hold}
        leads["maintenance_leads"] = min(self.maintenance_leads.values(), default=None)
        for name, lead in leads.items():
            if lead is not None and lead <= self.margin:
                raise ValueError(
                    f"{variable(name)} ({lead:g} s) leaves no time to drain: "
                    f"make it longer than {variable('margin')} ({self.margin:g} s)"
                )
        if self.agent_stop_selector and self.agent_stop_selector == self.agent_keep_selector:
            raise ValueError(
                f"{variable('agent_stop_selector')} and {variable('agent_keep_selector')} "
                "are the same: remove one"
            )
        self._check_consul()
        return self

    def _check_consul(self) -> None:
        given = {k: v for k, v in self if k.startswith("consul_") and v is not None}
        needs = dict.fromkeys(given, "consul_address")
        pairs = {"consul_cert_file": "consul_key_file", "consul_key_file": "consul_cert_file"}
        for name, needed in (*needs.items(), *pairs.items()):
            if name in given and needed not in given:
                raise ValueError(f"{variable(name)} needs {variable(needed)}: set both or neither")
        if self.consul_token and self.consul_token_file:
            raise ValueError(
                f"set {variable('consul_token')} or {variable('consul_token_file')}, not both"
            )
        for name, value in given.items():
            if isinstance(value, Path) and not value.is_file():
                raise ValueError(f"{variable(name)}: there is no file {value}: mount it there")

    @property
    def policy(self) -> Policy:
        chosen = {field.name: getattr(self, field.name) for field in fields(Policy)}
        for name, value in chosen.items():
            if name.endswith("_selector"):
                chosen[name] = Selector.parse(value) if value else getattr(_DEFAULT, name)
        return Policy(**chosen)


def variable(name: str) -> str:
    return PREFIX + name.upper()


def load_settings(flags: Mapping[str, Any]) -> Settings:
    """The settings from the environment, with `flags` winning over it."""
    _refuse_unknown(os.environ)
    if _SERVICE_LINK.match(os.environ.get(variable("http_port"), "")):
        # The link of a Service named spot-handler-http.
        flags = {"http_port": Settings.model_fields["http_port"].default, **flags}
    try:
        return Settings(**flags)
    except ValidationError as error:
        raise SettingsError(_in_one_line(error.errors()[0])) from None


def _refuse_unknown(environment: Mapping[str, str]) -> None:
    for key, value in environment.items():
        name = key.upper().removeprefix(PREFIX)
        if (
            not key.upper().startswith(PREFIX)
            or name.lower() in Settings.model_fields
            or _NOT_SETTINGS.fullmatch(name)
            or _SERVICE_LINK.match(value)
        ):
            continue
        near = difflib.get_close_matches(name.lower(), Settings.model_fields, n=1)
        fix = f"did you mean {variable(near[0])}?" if near else "see spot-handler run --help"
        raise SettingsError(f"{key} is not a setting: {fix}")


def _in_one_line(problem: Mapping[str, Any]) -> str:
    reason = str(problem["msg"]).removeprefix("Value error, ").replace("Input should", "it should")
    if not problem["loc"]:
        return reason
    name = str(problem["loc"][0])
    known_as = f"{variable(name)} (--{name.replace('_', '-')})"
    if problem["type"] == "missing":
        return f"{known_as} is required. {Settings.model_fields[name].description}"
    if problem["type"] == "bool_parsing":
        reason = "write true or false"
    # These may hold a secret.
    shown = "" if re.search("token|address|webhook", name) else f" cannot be {problem['input']!r}"
    return f"{known_as}{shown}: {reason}"
