"""Text and chat records, from files to seeded rows of tokens."""
