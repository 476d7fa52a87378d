"""The field types, a file for each. `base.Field` says what one must know."""
