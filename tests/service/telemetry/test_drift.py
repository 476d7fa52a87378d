import pytest

from harness.processes import wait_for
from harness.server import Server
from tests.helpers import records_of
from training.synthetic import shop

RECORDS = records_of(shop().sample(2800, seed=5)[0])


def drift_of(server, records):
    def counted():
        drift = server.admin.get("/drift").json()
        return drift["sampled_records"] > 0.95 * records and drift

    return {field["name"]: field for field in wait_for(counted)["fields"]}


@pytest.mark.parametrize("size", [7, 1400])
def test_drift_is_the_same_at_any_size_and_says_why(store, size):
    records = [
        record | {"price": 1e4} | ({"item_id": "new"} if at % 7 else {})
        for at, record in enumerate(RECORDS)
    ]
    with Server(store.root) as server:
        for first in range(0, len(records), size):
            server.predict(
                [
                    r | {"price": r["price"] + at}
                    for at, r in enumerate(records[first : first + size])
                ]
            )
        fields = drift_of(server, len(records))
    assert fields["item_id"]["state"] == "drifted"
    assert fields["item_id"]["reason"].startswith("86% of its values are unseen")
    assert fields["user_id"]["state"] == fields["device"]["state"] == "stable"


def test_a_few_contexts_are_too_few_to_tell(store):
    partial = [{key: v for key, v in record.items() if key != "user_id"} for record in RECORDS]
    with Server(store.root) as server:
        for user in range(4):
            server.predict(partial, context={"user_id": f"u{user}"})
        fields = drift_of(server, 4 * len(partial))
        assert (fields["user_id"]["state"], fields["item_id"]["state"]) == ("too_few", "stable")
        assert not server.metric("drift_psi", field="user_id")
