"""`ctrserve forget`: removing one value from all that the store can change."""
