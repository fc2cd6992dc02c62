import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

from ssd_runtime import AsyncEngine, Engine, EngineError, InputError, SamplingParams
from support.serving import PATIENCE, assert_cancelled, held, wait_until

LONG = SamplingParams(max_tokens=200, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


def seeded(seed):
    return SamplingParams(max_tokens=20, seed=seed, ignore_eos=True)


@pytest.fixture
def shared_engine(engine):
    return AsyncEngine(lambda: engine)


def test_many_tasks_on_several_loops_get_the_librarys_outputs(shared_engine, engine):
    async def one(seed):
        if seed % 3 == 0:
            return (await shared_engine.generate("abc", seeded(seed)))[0].token_ids
        if seed % 3 == 1:
            return (await shared_engine.chat(HELLO, seeded(seed)))[0].token_ids
        return [
            token async for delta in shared_engine.stream("abc", seeded(seed)) for token in delta.token_ids
        ]

    async def several(first):
        return await asyncio.gather(*map(one, range(first, first + 3)))

    with ThreadPoolExecutor(3) as loops:
        found = [
            ids for part in loops.map(lambda first: asyncio.run(several(first)), (0, 3, 6)) for ids in part
        ]
    prompts = [engine.chat_prompts(HELLO)[0] if seed % 3 == 1 else "abc" for seed in range(9)]
    want = [output.token_ids for output in engine.generate(prompts, list(map(seeded, range(9))))]
    assert found == want
    together = asyncio.run(shared_engine.generate(prompts, list(map(seeded, range(9)))))
    assert [output.token_ids for output in together] == want


def test_cancelling_a_task_cancels_its_requests(shared_engine, engine):
    async def main(hold):
        task = asyncio.create_task(shared_engine.generate(["a", "b"], LONG))
        await asyncio.to_thread(hold.reached.wait, PATIENCE)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert_cancelled(engine, hold, requests=2)

    with held(engine) as hold:
        asyncio.run(main(hold))


def test_closing_a_stream_cancels_its_request(shared_engine, engine):
    async def main(hold):
        async with aclosing(shared_engine.stream("a", LONG)) as deltas:
            await anext(deltas)
        assert_cancelled(engine, hold)

    with held(engine) as hold:
        asyncio.run(main(hold))


def test_a_request_whose_loop_has_closed_is_cancelled(shared_engine, engine):
    with held(engine) as hold:
        asyncio.run(shared_engine.submit(["a"], LONG))
        hold.released.set()
        assert_cancelled(engine, hold)


def test_the_loop_runs_during_tokenising_and_a_cancel_then_is_not_lost(shared_engine, engine, monkeypatch):
    began, may_end, encode = threading.Event(), threading.Event(), engine.tokenizer.encode
    monkeypatch.setattr(
        engine.tokenizer, "encode", lambda text: (began.set(), may_end.wait(PATIENCE), encode(text))[2]
    )

    async def main(hold):
        task = asyncio.create_task(shared_engine.generate("a", LONG))
        await asyncio.to_thread(began.wait, PATIENCE)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not hold.reached.is_set()
        may_end.set()
        assert_cancelled(engine, hold)

    with held(engine) as hold:
        asyncio.run(main(hold))


def test_an_engine_that_loads_after_its_caller_gave_up_is_closed(tiny_target):
    engine, may_load = Engine.from_models(tiny_target, max_context=64), threading.Event()

    async def main():
        loading = AsyncEngine(lambda: may_load.wait(PATIENCE) and engine)
        with pytest.raises(EngineError, match="still loading"):
            loading.status()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01), loading:
                pass

    asyncio.run(main())
    may_load.set()
    assert "closed" in wait_until(lambda: engine.status().failure)


def test_errors_reach_the_caller(tiny_target, tmp_path):
    async def main():
        with pytest.raises(InputError, match="absent"):
            await AsyncEngine.from_config(tmp_path / "absent.json")
        async with AsyncEngine.from_models(tiny_target, max_context=64) as engine:
            with pytest.raises(InputError, match="empty"):
                await engine.generate(["fine", []])
            assert await engine.generate([]) == []
            assert engine.status().prompt_tokens == 0
        with pytest.raises(EngineError, match="closed"):
            await engine.generate("x")

    asyncio.run(main())


def test_naming_the_class_imports_nothing_slow():
    slow = "{'torch', 'optuna', 'hydra', 'fastapi', 'starlette', 'pydantic'}"
    script = f"import sys; from ssd_runtime import AsyncEngine; print(sorted({slow} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
