import uuid

import pytest


@pytest.fixture
def name():
    """For a source, and for streams, that no other test uses."""
    return f"shop-{uuid.uuid4().hex[:12]}"
