import uvicorn
from fastapi import FastAPI
from plain import PORT, PlainScorer
from pydantic import BaseModel

app, scorer = FastAPI(), PlainScorer()


class Request(BaseModel):
    records: list[dict[str, str | float | None]]
    context: dict[str, str | float | None] | None = None


class Reply(BaseModel):
    probabilities: list[float]


@app.post("/predict")
async def predict(request: Request) -> Reply:
    context = request.context
    return Reply(
        probabilities=scorer.score(
            [context | r for r in request.records] if context else request.records
        )
    )


uvicorn.run(app, port=PORT, access_log=False)
