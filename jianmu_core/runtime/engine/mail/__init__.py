"""Mail: routing it, waiting for room and for replies, and keeping what could not be handled."""
