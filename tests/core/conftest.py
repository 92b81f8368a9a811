from tests.support.saved import agents_are_saved  # noqa: F401
