import subprocess
import sys
from pathlib import Path


def test_the_transform_works_without_the_libraries_of_config_reading_and_packing():
    absent = ["pydantic", "yaml", "ray", "numba", "highspy", "msgspec", "tokenizers", "rich", "typer"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); "
        "from raypack.integrations.transformers import model_inputs; from raypack.transform import tensors; "
        "from tests.transform.rows import *; "
        "batch = tensors.Transform(one_field(length=3), 0).batch(compact_table(one_field(), [[[5], [6]]])); "
        "print(batch['segment_ids'].tolist())"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout == "[[1, 2, 0]]\n", done.stderr
