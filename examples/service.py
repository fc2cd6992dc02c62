"""A service of your own around a tuned engine. In the folder with tuned.json:

uvicorn --app-dir PATH/TO/examples service:app
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel

from ssd_runtime import AsyncEngine, EngineError, InputError, Overloaded, SamplingParams


class Question(BaseModel):
    text: str
    max_tokens: int = 256


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, AsyncEngine]]:
    async with AsyncEngine.from_config("tuned.json", max_queue=64) as engine:
        yield {"engine": engine}


app = FastAPI(lifespan=lifespan)


@app.post("/ask")
async def ask(question: Question, request: Request) -> StreamingResponse:
    engine: AsyncEngine = request.state.engine
    (prompt,) = await engine.chat_prompts([{"role": "user", "content": question.text}])
    deltas = engine.stream(prompt, SamplingParams(max_tokens=question.max_tokens, temperature=0))
    first = await anext(deltas)  # a refusal is raised here, while the status can still be chosen

    async def text() -> AsyncIterator[str]:
        yield first.text
        async for delta in deltas:  # if the client leaves, this is cancelled, and the request with it
            yield delta.text

    return StreamingResponse(text(), media_type="text/plain")


@app.exception_handler(InputError)
@app.exception_handler(EngineError)
async def refuse(request: Request, error: Exception) -> JSONResponse:
    status = 400 if isinstance(error, InputError) else 429 if isinstance(error, Overloaded) else 503
    return JSONResponse({"error": str(error)}, status)
