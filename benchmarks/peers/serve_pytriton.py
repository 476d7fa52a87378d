import json

import numpy as np
from plain import PORT, PlainScorer
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

scorer = PlainScorer()


def infer(requests):
    scores = scorer.score_requests([json.loads(request["body"][0, 0]) for request in requests])
    return [{"probabilities": np.array([each], np.float32)} for each in scores]


config = TritonConfig(
    http_address="127.0.0.1", http_port=PORT, allow_grpc=False, allow_metrics=False
)
with Triton(config=config) as triton:
    triton.bind(
        "ctr",
        infer,
        inputs=[Tensor(name="body", dtype=bytes, shape=(1,))],
        outputs=[Tensor(name="probabilities", dtype=np.float32, shape=(-1,))],
        config=ModelConfig(max_batch_size=32),
    )
    triton.serve()
