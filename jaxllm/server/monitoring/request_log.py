"""The lines that --enable-log-requests writes for each prompt."""

import logging

from jaxllm.frontend import Generation
from jaxllm.progress import log
from jaxllm.server.options import MAX_LOG_LEN


def log_request(request_id: str | None, generation: Generation, max_log_len: int | None) -> None:
    """Log a request's settings, and at DEBUG its prompt.

    Whatever a client wrote is quoted, so it cannot forge a line or steer a terminal. Stop strings
    and schemas are users' text too, so no level has them.
    """
    prompt, first = generation.prompt, generation.requests[0]
    request_id = request_id or generation.request_id
    log.info(
        "Request %.200r: %d prompt tokens, n=%d, max_tokens=%d, temperature=%g, adapter=%r",
        request_id,
        len(prompt.token_ids),
        len(generation.requests),
        first.max_tokens,
        first.sampler.temperature,
        first.adapter and first.adapter.name,
    )
    if log.isEnabledFor(logging.DEBUG):
        whole = prompt.text or prompt.token_ids
        shown = whole[: MAX_LOG_LEN if max_log_len is None else max_log_len]
        cut = " ..." if len(shown) < len(whole) else ""
        log.debug("Request %.200r: prompt=%r%s", request_id, shown, cut)
