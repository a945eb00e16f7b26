"""Work on other threads, whose memory stays charged for as long as it runs."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import TypeVar

T = TypeVar("T")


async def in_thread(threads: Executor, work: Callable[[], T]) -> T:
    """Run `work` on a thread. A thread cannot be stopped, so a cancellation waits for work that has begun."""
    job = threads.submit(work)
    result = asyncio.wrap_future(job)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        job.cancel()
        await asyncio.gather(result, return_exceptions=True)
        raise


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Run `work`, such as a download, on a thread that neither a cancellation nor the process's exit waits for."""
    job: Future[T] = Future()

    def run() -> None:
        if job.set_running_or_notify_cancel():
            try:
                job.set_result(work())
            except Exception as error:
                job.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(job)
