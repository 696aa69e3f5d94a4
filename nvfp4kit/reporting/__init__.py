"""Progress callbacks, and figures and tables as people read them."""
