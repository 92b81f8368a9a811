"""A session's records: their layout, the journal that commits them, and reading them."""
