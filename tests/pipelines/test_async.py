"""`acall`, `achat` and `astream`."""

import asyncio
import itertools
import threading

import pytest

from stillshape import StillshapeError, TextGenerationPipeline
from tests.server.harness import HELLO, Steps, wait_until
from tests.support.tiny import random_ids


@pytest.fixture
def pipe(tiny):
    with TextGenerationPipeline(tiny("llama").folder, precision="float32", num_threads=1, slots=12) as pipeline:
        yield pipeline
    wait_until(lambda: "stillshape-steps" not in [thread.name for thread in threading.enumerate()])


def test_they_equal_the_blocking_calls_and_share_batches(pipe):
    steps, prompts, options = (
        Steps(pipe._loop.engines[0]),
        [f"Prompt {index}" for index in range(30)],
        {"num_tokens_to_generate": 20},
    )

    async def run():
        steps.hold()
        calls = asyncio.gather(*(pipe.acall(prompt, **options) for prompt in prompts))
        while len(pipe._loop.scheduler.waiting) + len(steps.seen[0] if steps.seen else ()) < len(prompts):
            await asyncio.sleep(0.005)  # the event loop runs while a step is under way
        steps.release()
        streamed = [token.text async for token in pipe.astream(HELLO, **options)]
        return await calls, await pipe.achat(HELLO, **options), "".join(streamed)

    outputs, chat, streamed = asyncio.run(asyncio.wait_for(run(), 60))
    assert max(map(len, steps.seen)) == pipe.slots
    assert [output.sequences[0] for output in outputs] == pipe(prompts, **options).sequences
    assert chat.generations[0].text == streamed == pipe.chat(HELLO, **options).generations[0].text


@pytest.mark.parametrize("streams", [False, True])
def test_cancelling_frees_the_slot(pipe, streams):
    steps = Steps(pipe._loop.engines[0])

    async def consume():
        long = {"num_tokens_to_generate": 300}
        return [token async for token in pipe.astream("a", **long)] if streams else await pipe.acall("a", **long)

    async def run():
        steps.hold()
        task = asyncio.create_task(consume())
        await asyncio.to_thread(wait_until, lambda: steps.blocked)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        steps.release()
        await pipe.acall("b", max_new_tokens=1)

    asyncio.run(run())
    assert list(map(len, steps.seen)) == [1, 1] and not any(slot.request for slot in pipe._loop.scheduler.slots)


def test_refusals_and_closing_reach_the_coroutine(pipe):
    steps = Steps(pipe._loop.engines[0])

    async def run():
        with pytest.raises(StillshapeError, match="empty"):
            await pipe.acall("")
        steps.hold()
        task = asyncio.create_task(pipe.acall("a", num_tokens_to_generate=300))
        await asyncio.to_thread(wait_until, lambda: steps.blocked)
        closing = asyncio.create_task(asyncio.to_thread(pipe.close))
        await asyncio.to_thread(wait_until, lambda: pipe._loop._closed)
        steps.release()
        with pytest.raises(StillshapeError, match="closed"):
            await task
        await closing

    asyncio.run(run())


@pytest.mark.slow
@pytest.mark.parametrize("shared_tokens", [0, 300])
def test_the_work_for_each_caller_does_not_grow_with_their_number(pipe, shared_tokens):
    def calls_in_the_scheduler(callers):
        count, opening = itertools.count(), random_ids(shared_tokens, callers)

        def profile(frame, event, argument):
            if event == "call" and "scheduling" in frame.f_code.co_filename:
                next(count)

        async def run():
            prompts = [opening + random_ids(4, index) for index in range(callers)]
            await asyncio.gather(*(pipe.acall([prompt], max_new_tokens=2) for prompt in prompts))

        wait_until(lambda: "stillshape-steps" not in [thread.name for thread in threading.enumerate()])
        threading.setprofile(profile)
        try:
            asyncio.run(run())
        finally:
            threading.setprofile(None)
        return next(count) / callers

    assert 10 < calls_in_the_scheduler(600) < 1.5 * calls_in_the_scheduler(60)
