"""The request travels as one JSON string, which is cheaper than a tensor for each field."""

import asyncio
import os

import orjson
import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.types import InferenceResponse, ResponseOutput
from plain import PORT, PlainScorer


class Model(MLModel):
    async def load(self):
        self.scorer = PlainScorer()
        return True

    async def predict(self, payload):
        (scores,) = self.scorer.score_requests([orjson.loads(payload.inputs[0].data[0])])
        output = ResponseOutput(
            name="probabilities", shape=[len(scores)], datatype="FP32", data=scores
        )
        return InferenceResponse(model_name=self.name, outputs=[output])


async def main():
    ports = {"http_port": PORT, "grpc_port": int(os.environ["SPARE_PORT"])}
    settings = Settings(
        host="127.0.0.1",
        parallel_workers=0,
        debug=False,
        metrics_endpoint=None,
        gzip_enabled=False,
        **ports,
    )
    await MLServer(settings).start([ModelSettings(name="ctr", implementation=Model)])


if __name__ == "__main__":
    asyncio.Runner(loop_factory=uvloop.new_event_loop).run(main())
