"""Where the SDK sends our calls, what they ask for, and how their refusals are worded."""

import contextlib
from urllib.parse import urlsplit

import pytest
from botocore.exceptions import ClientError

from handler.admin.account import Account
from handler.aws.autoscaling import AutoScaling
from handler.aws.ec2 import Ec2
from handler.aws.errors import AwsError, translated
from handler.aws.queue import Queue, endpoint_of
from handler.aws.service import connect_aws, region_of
from handler.lab.cloud import aws_environment
from handler.runtime.clock import Clock

NOWHERE = "http://127.0.0.1:1"
QUEUE = "https://sqs.eu-west-1.amazonaws.com/123456789012/notices"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in aws_environment(NOWHERE, NOWHERE).items():
        monkeypatch.setenv(name, value)


async def request_of(call, region="us-east-1"):
    """The signed request, which is never sent."""
    requests = []

    def intercept(request, **_):
        requests.append(request)
        raise ConnectionAbortedError

    async with connect_aws(region, Clock()) as aws:
        aws.session.register("before-send", intercept)
        with contextlib.suppress(AwsError):
            await call(aws)
    return requests[0]


@pytest.mark.parametrize(("variable", "region"), [("", "eu-west-1"), ("us-west-2", "us-west-2")])
async def test_the_queue_is_called_in_its_region_and_the_rest_in_ours(
    monkeypatch, variable, region
):
    monkeypatch.setenv("AWS_REGION", variable)
    sqs = await request_of(lambda aws: Queue(aws, QUEUE).receive(0, 1), region_of(QUEUE))
    scaling = await request_of(lambda aws: AutoScaling(aws).states(["i-1"]), region_of(QUEUE))
    assert b"/eu-west-1/sqs/" in sqs.headers["Authorization"]
    assert f"/{region}/autoscaling/".encode() in scaling.headers["Authorization"]


def test_a_command_goes_by_the_daemons_region_and_not_by_the_callers():
    plain, elsewhere = Account(QUEUE), Account(QUEUE, "us-west-2")
    assert (plain.region, plain.instances_region) == ("eu-west-1", "eu-west-1")
    assert (elsewhere.region, elsewhere.instances_region) == ("eu-west-1", "us-west-2")


@pytest.mark.parametrize(
    ("host", "endpoint"),
    [
        ("sqs-fips.us-east-1.amazonaws.com", "sqs-fips.us-east-1.amazonaws.com"),
        ("sqs.us-east-1.amazonaws.com", None),
    ],
)
def test_a_fips_host_is_kept(monkeypatch, host, endpoint):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert urlsplit(endpoint_of(f"https://{host}/123456789012/notices") or "").hostname == endpoint


async def test_instances_that_aws_manages_are_listed_too():
    request = await request_of(lambda aws: Ec2(aws).instance("i-1"))
    assert "IncludeManagedResources=true" in request.body


@pytest.mark.parametrize(
    ("code", "text", "right"),
    [
        ("KMS.AccessDeniedException", "", "kms:Decrypt"),
        ("KmsAccessDenied", "", "kms:Decrypt"),
        ("AccessDenied", "is not authorized to perform: kms:Decrypt", "kms:Decrypt"),
        ("AccessDenied", "", "sqs:ReceiveMessage"),
    ],
)
def test_a_denial_names_the_right_that_is_missing(code, text, right):
    error = ClientError({"Error": {"Code": code, "Message": text}}, "ReceiveMessage")
    assert str(translated(error, "sqs:ReceiveMessage")).startswith(f"AWS denies {right}")


def test_an_answer_with_no_words_is_named_by_its_status():
    error = ClientError({"Error": {}, "ResponseMetadata": {"HTTPStatusCode": 502}}, "Receive")
    assert str(translated(error, "sqs:ReceiveMessage")) == "sqs:ReceiveMessage: HTTP 502"
