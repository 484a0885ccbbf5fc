"""vLLM's other flags for data parallelism."""

import pytest

from tests.cli.test_serve_flags import read, refusal


@pytest.mark.parametrize(
    ("line", "backend"),
    [
        ("-dp 4 --data-parallel-size-local 4 --data-parallel-backend mp", "mp"),
        ("-dp 4 -dpl 2 -dpb ray", "ray"),
        ("-dp 4 -dpb mp --distributed-executor-backend ray", "ray"),
    ],
)
def test_data_parallel_flags_choose_where_replicas_run(line, backend):
    options, _ = read(f"m {line}")
    assert (options.data_parallel_size, options.distributed_executor_backend) == (4, backend)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-dp 4 -dpl 2", "--data-parallel-size-local is 2, but --data-parallel-size is 4"),
        ("-dp 4 -dpl 1", "one server starts all replicas"),
        ("-dp 4 --data-parallel-rank 0", "starts all --data-parallel-size replicas"),
        ("-dpb ray --distributed-executor-backend mp", "Leave one of them out"),
        ("-dpb slurm", "slurm"),
    ],
)
def test_what_would_start_only_some_replicas_is_refused(line, message):
    assert message in refusal(f"m {line}")
