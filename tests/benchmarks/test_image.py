from contextlib import closing
from unittest.mock import patch

import pytest

from benchmarks.engines import Jaxllm
from benchmarks.measure import Job, case_figures
from benchmarks.workloads import CONFIG_ONLY
from jaxllm.runtime.step.tile_positions import TilePositions


@pytest.mark.slow
def test_each_request_of_the_image_case_brings_a_new_image_to_the_engine(tiny):
    settings = CONFIG_ONLY | {"model": tiny("qwen3_5_vision"), "max_model_len": 128}
    settings |= {"max_num_seqs": 1, "max_num_batched_tokens": 64}
    job = Job("jaxllm", settings, [], 200, [], shrink=64)
    watched = patch.object(TilePositions, "admit", autospec=True, side_effect=TilePositions.admit)
    with closing(Jaxllm(settings)) as engine, watched as admit:
        found = dict(case_figures("image", engine, job))
    tiles = [tile for call in admit.call_args_list for tile in call.args[2]]
    assert len({bytes(tile.pixels) for tile in tiles}) == admit.call_count > 1
    assert {tile.num_features for tile in tiles} == {found["image_tokens"]}
    assert {"first_token_ms", "ms_per_token"} < found.keys()
