import threading
import weakref

import pytest

from jaxllm.types.errors import EngineError
from tests.launch import fakes
from tests.launch.helpers import PATIENCE_SECONDS, open_stream, run, start


@pytest.mark.parametrize("dies", [False, True])
def test_the_executor_is_made_by_the_caller_then_closed_and_dropped(folder, dies):
    events = []

    def factory(config, *, warm_up):
        executor = fakes.working(config, warm_up=warm_up)
        executor.close = lambda: events.append("closed")
        weakref.finalize(executor, events.append, "dropped")
        events.append(threading.current_thread())
        return executor

    client = fakes.start("in_thread", folder, create_executor=factory)
    stream = open_stream(client)
    if dies:
        with pytest.raises(EngineError):
            run(client, start(client, [fakes.RAISE]))
    client.close()
    assert events == [threading.current_thread(), "closed", "dropped"]
    stream.close()


def test_the_engines_own_thread_may_close_the_client(folder):
    closed = threading.Event()
    with fakes.start("in_thread", folder, create_executor=fakes.working) as client:
        client.on_failure(lambda error: (client.close(), closed.set()))
        with pytest.raises(EngineError):
            run(client, start(client, [fakes.RAISE]))
        assert closed.wait(PATIENCE_SECONDS)
