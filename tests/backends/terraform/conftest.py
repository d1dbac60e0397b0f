import shutil

import pytest
from support import require


@pytest.fixture
def tofu():
    require(shutil.which("tofu"), "OpenTofu: see ci/tools/opentofu")
