"""The steps and jobs that settings switch on."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from handler.aws.ec2 import Ec2
from handler.aws.service import Aws
from handler.kube.client import KubeClient
from handler.settings import Settings
from handler.termination.steps import StepFactory
from handler.termination.workshop import Workshop

Job = Callable[[], Coroutine[Any, Any, None]]


@dataclass
class Parts:
    steps: list[StepFactory] = field(default_factory=list)
    # Run on every replica, and only while leading.
    jobs: list[Job] = field(default_factory=list)
    leader_jobs: list[Job] = field(default_factory=list)


def optional_parts(
    settings: Settings, shop: Workshop, kube: KubeClient, aws: Aws, ec2: Ec2
) -> Parts:
    return Parts()
