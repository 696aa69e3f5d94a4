"""What the methods that read text share: the offloaded model, its replay, and its statistics."""
