import bentoml
from plain import PlainScorer


@bentoml.service(workers=1, logging={"access": {"enabled": False}}, metrics={"enabled": False})
class Service:
    def __init__(self):
        self.scorer = PlainScorer()

    @bentoml.api
    async def predict(self, records: list[dict], context: dict | None = None) -> dict:
        return {
            "probabilities": self.scorer.score_requests([{"records": records, "context": context}])[
                0
            ]
        }
