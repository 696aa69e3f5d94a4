import numba
import numpy as np
import pytest
import torch

from nvfp4kit.kernels.cpu import pools, simd


@numba.cfunc("int64(int64, int64, int64, float64, int64)")
def mark(task, tasks, board, value, failing):
    numba.carray(simd.as_pointer(board), 8, np.float64)[task] += value * tasks
    return task != failing


@pytest.fixture(params=["torch's threads", "Numba's pool"])
def threads(request, monkeypatch):
    if request.param == "Numba's pool":
        monkeypatch.setattr(pools, "_openmp", lambda: None)
    elif not pools._openmp():
        pytest.skip("this build of torch has no GOMP_parallel")
    before, count = torch.get_num_threads(), 3 if pools._openmp() else pools._pool_size()
    torch.set_num_threads(min(count, 3))
    yield min(count, 3)
    torch.set_num_threads(before)


def run(tasks, value, failing=-1):
    """Whether all tasks finished, and what each wrote."""
    board, runner = np.zeros(8), pools.Runner(mark, (numba.int64, numba.float64, numba.int64))
    args = board.ctypes.data, value, failing
    return runner.together(tasks, args) if tasks else runner.alone(args), board.tolist()


@pytest.mark.parametrize("asked", [0, 1, 2, 3])
def test_each_task_runs_once(threads, asked):
    tasks = min(max(asked, 1), threads)
    assert run(asked, 0.5) == (True, [0.5 * tasks] * tasks + [0] * (8 - tasks))


def test_a_team_smaller_than_asked_shares_all_the_work(threads):
    torch.set_num_threads(1)
    finished, board = run(8, 1.0)
    tasks = int(board[0])
    assert finished
    assert tasks > 0
    assert board == [tasks] * tasks + [0] * (8 - tasks)


def test_one_failed_task_fails_the_run(threads):
    assert not run(0, 1.0, failing=0)[0]
    for failing in range(threads):
        assert not run(threads, 1.0, failing)[0]
