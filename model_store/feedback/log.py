"""The names that logged requests and joined rows use."""

from typing import Literal

# A reply's scores come from the "active" or the "canary" version. A second opinion on the same
# request comes from the "shadow", or as the "baseline" from the active version.
ScoreRole = Literal["active", "canary", "shadow", "baseline"]
SERVED_ROLES = ("active", "canary")
# The label and the time of joined rows, named to clash with no feature.
JOINED_LABEL, JOINED_TIME = "_clicked", "_time"
