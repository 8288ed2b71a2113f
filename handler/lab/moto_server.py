"""moto's server, with each queue's lock held for a whole call.

Its threads share a queue unguarded, so a message that is sent during a delete can vanish.
"""

from collections.abc import Callable
from typing import Any

from moto.server import main
from moto.sqs.models import SQSBackend

_CALLS = ("send_message", "receive_message", "delete_message", "change_message_visibility")


def _locked(call: Callable[..., Any]) -> Callable[..., Any]:
    def locked(backend: SQSBackend, queue_name: str, *arguments: Any, **options: Any) -> Any:
        # A long poll waits on this same condition, and so lets go of it meanwhile.
        with backend.get_queue(queue_name)._messages_lock:  # noqa: SLF001
            return call(backend, queue_name, *arguments, **options)

    return locked


if __name__ == "__main__":
    for name in _CALLS:
        setattr(SQSBackend, name, _locked(getattr(SQSBackend, name)))
    main()
