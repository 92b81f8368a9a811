import pytest

pytest.register_assert_rewrite("tests.support.provider_contract", "tests.support.provider_failures")
