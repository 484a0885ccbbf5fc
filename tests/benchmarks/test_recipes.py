from benchmarks import recipes

GUIDE = """
# Running on NVIDIA
```bash
vllm serve a --port <your_port> \\
  --max-model-len $LENGTH --hf-overrides '{"b":
  1}' > log &  # a comment
VLLM_X=1 vllm serve b --tool-server demo
```
## On an MI300X
```bash
vllm serve c
```
"""


def test_a_guides_commands_for_nvidia_are_found_and_checked(tmp_path):
    (tmp_path / "Qwen").mkdir()
    (tmp_path / "Qwen/Qwen3.md").write_text(GUIDE)
    passing, stopped = recipes.commands(tmp_path)
    assert passing.words[-2:] == ("--hf-overrides", '{"b":\n  1}')
    assert recipes.refusal(passing.words) is None
    assert "--tool-server" in recipes.refusal(stopped.words)
