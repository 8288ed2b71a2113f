"""Our values as they are put together, and what there is to say of them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic.alias_generators import to_camel

from handler.compat.options import Value
from handler.core.node import TAINT
from handler.settings import variable

_Kind = TypeVar("_Kind", bound=dict[str, Any] | list[Any])
ROLE = "eks.amazonaws.com/role-arn"
_ROLE_ARN = re.compile(r"arn:[a-z-]+:iam::(\d{12}):role/\S+")
_REGION = re.compile(r"[a-z]+(-[a-z]+)+-\d+")
_SECRETS = ("webhook_url", "webhook_headers", "webhook_proxy")


class MigrationError(Exception):
    """One line that says what cannot be read or is missing."""


@dataclass
class Migration:
    values: dict[str, Any] = field(default_factory=dict)
    # What is left to do by hand, or was not carried over.
    notes: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)

    def put(self, path: str, value: object) -> None:
        if value in (None, "", [], {}):
            return
        *parents, key = path.split(".")
        level = self.values
        for parent in parents:
            level = level.setdefault(parent, {})
        level[key] = value

    def add(self, key: str, entry: Mapping[str, Any]) -> None:
        self.values.setdefault(key, []).append(dict(entry))

    def put_variable(self, name: str, value: object) -> None:
        self.add("extraEnv", {"name": name, "value": as_text(value)})

    def put_settings(self, settings: Mapping[str, Value]) -> None:
        for name, value in settings.items():
            if name in _SECRETS:
                self.put_variable(variable(name), value)
            elif name in {"queue_url", "http_port"}:
                self.put(to_camel(name), value)
            else:
                self.put(f"settings.{to_camel(name)}", value)

    def put_region(self, region: str) -> None:
        if region and not _REGION.fullmatch(region):
            raise MigrationError(f"{region!r:.60} is not a region such as us-east-1")
        self.put("aws.region", region)

    def put_account(self, values: Mapping[str, Any]) -> None:
        """The service account, and with it the role."""
        account = part(values, "serviceAccount", dict)
        annotations = texts(account, "annotations")
        if _ROLE_ARN.fullmatch(annotations.get(ROLE, "")):
            self.put("aws.roleArn", annotations.pop(ROLE))
        self.put("serviceAccount.annotations", annotations)
        if account.get("name"):
            self.notes.append(
                f"The service account {account['name']} is not reused, so that both handlers can "
                "be installed at once."
            )

    def put_pod(self, values: Mapping[str, Any], *, per_node: bool) -> None:
        for key in ("nodeSelector", "podLabels", "podAnnotations"):
            self.put(key, texts(values, key))
        self.put("affinity", part(values, "affinity", dict))
        prefix = "daemonSet." if per_node else ""
        self.put(f"{prefix}priorityClassName", as_text(values.get("priorityClassName")))
        tolerations = entries(values, "tolerations")
        kept = tolerations if per_node else [t for t in tolerations if not _covers_our_taint(t)]
        self.put(f"{prefix}tolerations", kept)
        if kept != tolerations:
            self.notes.append(
                "A toleration of every taint is left out: it would let the handler onto a node "
                "that is going. Name each taint to tolerate."
            )
        if per_node and kept and not any(map(_covers_our_taint, kept)):
            self.values["daemonSet"]["tolerations"] = [*kept, {"key": TAINT, "operator": "Exists"}]
        if values.get("resources"):
            self.notes.append("resources is not carried over: our chart's suit this daemon.")


def _covers_our_taint(toleration: Mapping[str, Any]) -> bool:
    key, effect = toleration.get("key") or "", toleration.get("effect") or ""
    return key in {"", TAINT} and effect in {"", "NoSchedule"}


def account_of(values: Mapping[str, Any]) -> str:
    role = texts(part(values, "serviceAccount", dict), "annotations").get(ROLE, "")
    return found[1] if (found := _ROLE_ARN.fullmatch(role)) else ""


def as_text(value: object) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def part(values: Mapping[str, Any], key: str, kind: type[_Kind]) -> _Kind:
    found = values.get(key) or kind()
    if not isinstance(found, kind):
        raise MigrationError(f"{key} must be a {'map' if kind is dict else 'list'}")
    return found


def texts(values: Mapping[str, Any], key: str) -> dict[str, str]:
    return {name: as_text(v) for name, v in part(values, key, dict).items() if v is not None}


def entries(values: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    found: list[Any] = part(values, key, list)
    if not all(isinstance(entry, dict) for entry in found):
        raise MigrationError(f"each entry of {key} must be a map")
    return found
