"""Config files that Accelerate itself would not read."""

import json

import pytest
from samples import DEEPSPEED, SAVED_AS, ZERO


@pytest.mark.matrix
def test_stock_accelerate_gets_clean_copies(local):
    (local.folder / "zero.json").write_bytes(SAVED_AS["comments"](ZERO))
    (local.folder / "c.yaml").write_bytes(SAVED_AS["tabs"](DEEPSPEED))
    local.write(
        "t.py", "import os\nprint(open(os.environ['ACCELERATE_DEEPSPEED_CONFIG_FILE']).read())"
    )
    result = local.run("launch-safe --via accelerate --config_file c.yaml t.py")
    assert result.json() == json.loads(ZERO)
