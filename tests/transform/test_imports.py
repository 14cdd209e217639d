import subprocess
import sys


def test_the_transform_loads_without_the_libraries_of_config_reading_and_packing():
    absent = ["pydantic", "yaml", "ray", "numba", "highspy", "msgspec", "tokenizers", "rich", "typer"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); "
        "import raypack.transform.tensors, raypack.transform.model_inputs"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
