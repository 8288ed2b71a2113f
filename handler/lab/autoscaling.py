"""A stand-in for the four calls of Auto Scaling's API that concern hooks, which moto lacks."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any
from xml.sax.saxutils import escape

from aiohttp import web

from handler.lab.lifecycle import Action, Lifecycle
from handler.lab.processes import LOOPBACK

XMLNS = "http://autoscaling.amazonaws.com/doc/2011-01-01/"
STATUS_OF_ERROR = {
    "AccessDenied": 403,
    "InternalFailure": 500,
    "ResourceContention": 500,
    "ServiceUnavailable": 503,
}
MOST_INSTANCES = 50

Params = Mapping[str, str]


class RefusalError(Exception):
    def __init__(self, message: str, code: str = "ValidationError") -> None:
        super().__init__(message)
        self.code = code


@dataclass
class Call:
    at: float
    operation: str
    params: Params
    error: str | None = None


@dataclass
class Fault:
    code: str
    operation: str | None
    times: float


class AutoScaling(Lifecycle):
    def __init__(self) -> None:
        super().__init__()
        self.port = 0
        self.calls: list[Call] = []
        self._faults: list[Fault] = []
        self._operations: dict[str, Callable[[Params], dict[str, Any]]] = {
            "CompleteLifecycleAction": self._complete,
            "RecordLifecycleActionHeartbeat": self._record_heartbeat,
            "DescribeLifecycleHooks": self._describe_hooks,
            "DescribeAutoScalingInstances": self._describe_instances,
        }

    @classmethod
    @asynccontextmanager
    async def start(cls) -> AsyncIterator["AutoScaling"]:
        service = cls()
        application = web.Application()
        application.router.add_post("/", service._answer)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, LOOPBACK, 0).start()
            service.port = runner.addresses[0][1]
            yield service
        finally:
            service.close()
            await runner.cleanup()

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    def fail(
        self, code: str = "Throttling", *, operation: str | None = None, times: float = float("inf")
    ) -> None:
        """Answers calls with this error, `times` times or until `recover`."""
        self._faults.append(Fault(code, operation, times))

    def recover(self) -> None:
        self._faults.clear()

    async def _answer(self, request: web.Request) -> web.Response:
        params = {name: str(value) for name, value in (await request.post()).items()}
        call = Call(time.time(), params.get("Action", ""), params)
        self.calls.append(call)
        request_id = {"RequestId": uuid.uuid4()}
        try:
            result = self._perform(call)
        except RefusalError as refusal:
            call.error = refusal.code
            status = STATUS_OF_ERROR.get(refusal.code, 400)
            blame = "Sender" if status < 500 else "Receiver"
            error = {"Type": blame, "Code": refusal.code, "Message": refusal}
            return _response("ErrorResponse", {"Error": error, **request_id}, status)
        body = {f"{call.operation}Result": result, "ResponseMetadata": request_id}
        return _response(f"{call.operation}Response", body, 200)

    def _perform(self, call: Call) -> dict[str, Any]:
        for fault in self._faults:
            if fault.times > 0 and fault.operation in {None, call.operation}:
                fault.times -= 1
                raise RefusalError(f"{fault.code} was injected into {call.operation}", fault.code)
        if call.operation not in self._operations:
            raise RefusalError(f"The lab does not serve {call.operation}", "InvalidAction")
        return self._operations[call.operation](call.params)

    def _complete(self, params: Params) -> dict[str, Any]:
        result = params.get("LifecycleActionResult", "")
        if result not in {"CONTINUE", "ABANDON"}:
            raise RefusalError("LifecycleActionResult must be CONTINUE or ABANDON")
        self.end(self._active_action(params), "completed", result)
        return {}

    def _record_heartbeat(self, params: Params) -> dict[str, Any]:
        self.heartbeat(self._active_action(params))
        return {}

    def _active_action(self, params: Params) -> Action:
        token, instance_id = params.get("LifecycleActionToken"), params.get("InstanceId")
        if not token and not instance_id:
            raise RefusalError("Either LifecycleActionToken or InstanceId must be given")
        for action in self.active:
            if (
                action.hook.group == params.get("AutoScalingGroupName")
                and action.hook.name == params.get("LifecycleHookName")
                and token in {None, action.token}
                and instance_id in {None, action.instance_id}
            ):
                return action
        key = f"token {token}" if token else f"instance ID {instance_id}"
        raise RefusalError(f"No active Lifecycle Action found with {key}")

    def _describe_hooks(self, params: Params) -> dict[str, Any]:
        group = params.get("AutoScalingGroupName", "")
        if group not in self.groups:
            raise RefusalError(f"Group {group} not found")
        names = _members(params, "LifecycleHookNames")
        hooks = [
            {
                "LifecycleHookName": hook.name,
                "AutoScalingGroupName": group,
                "LifecycleTransition": hook.transition,
                "HeartbeatTimeout": hook.heartbeat_timeout,
                "GlobalTimeout": hook.global_timeout,
                "DefaultResult": hook.default_result,
            }
            for hook in self.groups[group].values()
            if not names or hook.name in names
        ]
        return {"LifecycleHooks": hooks}

    def _describe_instances(self, params: Params) -> dict[str, Any]:
        asked = _members(params, "InstanceIds")
        if len(asked) > MOST_INSTANCES:
            raise RefusalError(f"At most {MOST_INSTANCES} instance ids may be given")
        instances = [
            {
                "InstanceId": instance_id,
                "AutoScalingGroupName": instance.group,
                "LifecycleState": instance.state,
                "HealthStatus": "HEALTHY",
                "ProtectedFromScaleIn": "false",
            }
            for instance_id in asked or self.instances
            if (instance := self.instances.get(instance_id))
        ]
        return {"AutoScalingInstances": instances}


def _members(params: Params, name: str) -> list[str]:
    return [value for key, value in params.items() if key.startswith(f"{name}.member.")]


def _response(root: str, body: dict[str, Any], status: int) -> web.Response:
    text = f'<{root} xmlns="{XMLNS}">{_xml(body)}</{root}>'
    return web.Response(text=text, status=status, content_type="text/xml")


def _xml(value: object) -> str:
    if isinstance(value, dict):
        return "".join(f"<{name}>{_xml(inner)}</{name}>" for name, inner in value.items())
    if isinstance(value, list):
        return "".join(f"<member>{_xml(inner)}</member>" for inner in value)
    return escape(str(value))
