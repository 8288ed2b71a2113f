"""The Python names of earlier releases that have since moved. No code of ours uses them."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# By its old name, where a module is now. All names are below `handler`.
_MODULES = {
    "core.family": "core.deployment",
    "core.progress": "core.drain",
    "inspection": "admin",
    "inspection.checks": "admin.checks",
    "inspection.checks.cloud": "admin.checks.cloud",
    "inspection.checks.daemon": "admin.checks.daemon",
    "inspection.checks.documents": "admin.checks.documents",
    "inspection.checks.neighbours": "admin.checks.neighbours",
    "inspection.forecast": "admin.forecast",
    "inspection.words": "admin.words",
    "intake.inbox": "intake.consumer",
    "kube.families": "kube.deployments",
    "telemetry.clock": "runtime.clock",
    "termination.consul": "features.consul",
}
# By a module's old name: what each of its old names is called now, or module:name if elsewhere.
_NAMES = {
    "core.agents": {"Ruling": "AgentRule"},
    "core.balancers": {"Leaver": "DrainingTarget", "Member": "Target"},
    "core.capacity": {"Room": "NodeCapacity", "Seeker": "PodRequest"},
    "core.family": {
        "Family": "DeploymentPods",
        "Hazards": "SurgeBlockers",
        "may_have_family": "may_have_deployment",
    },
    "core.messages": {
        "Going": "NoticeIssued",
        "Launching": "InstanceLaunching",
        "News": "InstanceEvent",
        "Running": "InstanceStarted",
        "Withdrawn": "NoticeWithdrawn",
    },
    "core.progress": {
        "Holds": "_aliases.progress:Holds",
        "Moves": "_aliases.progress:Moves",
        "Progress": "_aliases.progress:Progress",
        "STUCK_AFTER": "core.pod_state:STUCK_AFTER",
        "Setback": "core.pod_state:FailedEviction",
        "state_of": "core.pod_state:state_of",
    },
    "core.surge": {"Fate": "SweepAction", "Ruling": "SurgeRule", "fate_of": "sweep_action"},
    "kube.families": {"read_family": "read_deployment_pods"},
    "notify.outbox": {
        "MESSAGES": "telemetry.metrics:WEBHOOK_MESSAGES",
        "RETRIES": "telemetry.metrics:WEBHOOK_RETRIES",
    },
    "termination.consul": {"Member": "ConsulMember"},
    "termination.report": {"Report": "core.drain:Report"},
}


class _Finder:
    """Adds a module `__getattr__` for the old names, to an empty module where the file has gone."""

    def find_spec(self, name: str, path: Sequence[str] | None, _: object = None) -> object:
        old = name.removeprefix("handler.")
        if old == name or not (old in _MODULES or old in _NAMES):
            return None
        if old in _MODULES:
            return ModuleSpec(name, _Loader(name, ""), is_package=True)
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        old = self.name.removeprefix("handler.")

        def find(name: str) -> object:
            moved = old in _MODULES and not name.startswith("__")
            if not (new := _NAMES.get(old, {}).get(name, name if moved else "")):
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
            home, _, attribute = new.rpartition(":")
            found = importlib.import_module(f"handler.{home or _MODULES.get(old, old)}")
            return getattr(found, attribute)

        vars(module)["__getattr__"] = find
        if self.path:
            super().exec_module(module)


def install() -> None:
    sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
