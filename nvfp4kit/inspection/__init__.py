"""`inspect` and `verify`: checks on a checkpoint's files, and on its batch invariance."""
