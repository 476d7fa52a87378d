"""The roles in which a version scores a logged request."""

from typing import Literal

# A reply's scores come from the "active" or the "canary" version. A second opinion on the same
# request comes from the "shadow", or as the "baseline" from the active version.
ScoreRole = Literal["active", "canary", "shadow", "baseline"]
SERVED_ROLES = ("active", "canary")
