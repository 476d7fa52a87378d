"""Tables of users, items and the like, which are joined to a record by a key."""
