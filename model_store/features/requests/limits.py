"""How large a request may be, and the sizes of the steps in which it is read."""

from model_store.common.errors import TooLarge

MAX_KEYS = 1024
MAX_KEY_LENGTH = 256
MAX_CONTEXT_BYTES = 1 << 20
# With the items of lists. A record is read in one step, during which nothing else runs.
MAX_RECORD_VALUES = 1 << 17

# The records in a batch, and in one run of the graph on a CPU. More would push the graph's tensors
# out of a core's cache, and keep other requests from their turn.
BATCH_RECORDS = 128
# A batch also ends at this many bytes. A request that fits in one is *light*.
BATCH_BYTES = 128 << 10
# The slots that are encoded at a time, of all records together
PART_SLOTS = 1 << 20


def check_count(records: int, limit: int) -> None:
    if records > limit:
        raise TooLarge(f"The request has {records} records; the limit is {limit}.")


def check_values(values: int) -> None:
    if values > MAX_RECORD_VALUES:
        raise TooLarge(f"A record has more than the limit of {MAX_RECORD_VALUES} values and items.")


def check_keys(count: int, longest: int = 0) -> None:
    if count > MAX_KEYS or longest > MAX_KEY_LENGTH:
        raise TooLarge(
            f"A request may use {MAX_KEYS} different keys, each of up to "
            f"{MAX_KEY_LENGTH} characters."
        )
