"""A JSON Lines audit log, and redaction before storage. The plugin tutorial builds this package."""
