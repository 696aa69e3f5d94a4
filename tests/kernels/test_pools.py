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


@pytest.mark.parametrize("asked", [0, 1, 2, 3])
def test_each_task_runs_once(threads, asked):
    board, tasks = np.zeros(8), min(max(asked, 1), threads)
    assert pools.run(mark.address, asked, (board.ctypes.data, 0.5, -1))
    assert board.tolist() == [0.5 * tasks] * tasks + [0] * (8 - tasks)


def test_a_team_smaller_than_asked_shares_all_the_work(threads):
    board = np.zeros(8)
    torch.set_num_threads(1)
    assert pools.run(mark.address, 8, (board.ctypes.data, 1.0, -1))
    tasks = int(board[0])
    assert board.tolist() == [tasks] * tasks + [0] * (8 - tasks)
    assert tasks > 0


def test_one_failed_task_fails_the_run(threads):
    board = np.zeros(8)
    for failing in range(threads):
        assert not pools.run(mark.address, threads, (board.ctypes.data, 1.0, failing))
