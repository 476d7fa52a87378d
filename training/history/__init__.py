"""What the store remembers of earlier logs: which rows they had, and a sample to learn again."""
