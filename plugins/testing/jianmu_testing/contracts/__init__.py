"""One suite for each kind of plugin. Subclass a suite, and give it the fixture that it names."""

import pkgutil

import pytest

# So that a failed comparison in a suite shows its values, as one in the user's own tests does.
pytest.register_assert_rewrite(
    *(each.name for each in pkgutil.iter_modules(__path__, f"{__name__}."))
)
