"""Answers that moto does not give: a denial, and IAM's simulator."""

from contextlib import asynccontextmanager
from fnmatch import fnmatchcase

from aiohttp import web

from handler.lab.processes import LOOPBACK
from tests.deploy.stacks import listed


@asynccontextmanager
async def answering(answer):
    """`answer` gets a query call's parameters, and gives its result as XML, or None to deny it."""

    async def handle(request):
        params = await request.post()
        if (result := answer(params)) is not None:
            action = params["Action"]
            text = f"<{action}Response><{action}Result>{result}</{action}Result></{action}Response>"
            return web.Response(text=text, content_type="text/xml")
        return web.json_response({"__type": "AccessDeniedException", "message": "no"}, status=403)

    application = web.Application()
    application.router.add_post("/", handle)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, LOOPBACK, 0).start()
        yield f"http://{LOOPBACK}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def simulator(statements):
    """SimulatePrincipalPolicy for a role with these Allow statements, their conditions aside."""

    def decision(action, resource):
        allowed = any(
            action in listed(statement["Action"])
            and any(fnmatchcase(resource, each) for each in listed(statement["Resource"]))
            for statement in statements
        )
        return "allowed" if allowed else "implicitDeny"

    def answer(params):
        members = "".join(
            f"<member><EvalActionName>{action}</EvalActionName><EvalDecision>"
            f"{decision(action, params['ResourceArns.member.1'])}</EvalDecision></member>"
            for key, action in params.items()
            if key.startswith("ActionNames.")
        )
        return f"<EvaluationResults>{members}</EvaluationResults><IsTruncated>false</IsTruncated>"

    return answer
