import litserve
from plain import PORT, PlainScorer


class Api(litserve.LitAPI):
    def setup(self, device):
        self.scorer = PlainScorer()

    def batch(self, requests):
        return requests

    def predict(self, requests):
        return self.scorer.score_requests(requests)

    def encode_response(self, scores):
        return {"probabilities": scores}


if __name__ == "__main__":
    server = litserve.LitServer(Api(max_batch_size=32, batch_timeout=0.001), accelerator="cpu")
    server.run(host="127.0.0.1", port=PORT, generate_client_file=False, log_level="warning")
