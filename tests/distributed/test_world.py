"""How work is shared among the ranks."""

import pytest

from video_opd.distributed import world


@pytest.mark.parametrize(("rank", "own_costs"), [(0, [9]), (1, [3, 3, 2, 1])])
def test_work_is_shared_by_cost(rank, own_costs, monkeypatch):
    monkeypatch.setattr(world, "size", lambda: 2)
    monkeypatch.setattr(world, "rank", lambda: rank)

    assert world.share([1, 2, 9, 3, 3], lambda cost: cost) == own_costs
