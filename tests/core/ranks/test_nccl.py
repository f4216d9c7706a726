"""What the transport does around NCCL, which a stand-in plays."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch

from lanewise.core.errors import SetupError
from lanewise.core.ranks.board import LOOPBACK, Board
from lanewise.core.ranks.transport import Transport
from lanewise.core.weights.cuts import Rank

SETTINGS = ("NCCL_GRAPH_REGISTER", "NCCL_SOCKET_IFNAME", "TORCH_NCCL_ASYNC_ERROR_HANDLING")


class FakeNccl:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        pass


@pytest.fixture(autouse=True)
def without_a_card(monkeypatch):
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", FakeNccl, raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", lambda card: None)
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name not in SETTINGS})


def connect(monkeypatch, finish, check=lambda: None):
    """`finish` stands for NCCL's first collectives."""
    monkeypatch.setattr(torch.cuda, "synchronize", lambda card: finish())
    Transport(board := Board.host(LOOPBACK, 0), Rank(0, 1), check).connect_cards(board, torch.device("cpu"))


def settings():
    return [os.environ.get(name) for name in SETTINGS]


def test_graphs_register_no_buffers_and_the_other_settings_end_with_the_connecting(monkeypatch):
    seen = []
    connect(monkeypatch, lambda: seen.append(settings()))
    assert seen == [["0", "=lo", "0"]]
    assert settings() == ["0", None, None]


def test_the_users_own_settings_stay(monkeypatch):
    os.environ.update(dict.fromkeys(SETTINGS, "1"))
    connect(monkeypatch, lambda: None)
    assert settings() == ["1", "1", "1"]


def test_a_rank_that_is_lost_while_nccl_connects_ends_the_wait(monkeypatch):
    stuck, released, finished = threading.Event(), threading.Event(), []

    def wait_for_the_lost_rank():
        stuck.set()
        finished.append(released.wait(20))

    def check():
        if stuck.is_set():
            raise SetupError("rank 1 died")

    with pytest.raises(SetupError, match="rank 1 died"):
        connect(monkeypatch, wait_for_the_lost_rank, check)
    assert not finished
    released.set()


def test_an_error_of_nccl_reaches_the_caller(monkeypatch):
    def refuse():
        raise RuntimeError("no socket interface found")

    with pytest.raises(RuntimeError, match="no socket interface found"):
        connect(monkeypatch, refuse)
