"""Who may use a node's key, and what becomes of its requests, on Flower's own LinkState."""

import os
import shutil

import pytest
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest, PushMessagesRequest
from flwr.proto.message_pb2 import Message, Metadata, ObjectTree
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.superlink.federation import NoOpFederationManager

from fedsyn.deployment.gate import drop_unsafe_variables
from fedsyn.deployment.reconnecting import Connections, instance_of
from fedsyn.protocol.polling import poll_interval

REQUEST, REPLY = "a" * 64, "b" * 64
PULL = PullMessagesRequest()
PUSH = PushMessagesRequest(messages_list=[Message(metadata=Metadata(message_id=REPLY))])


class Link:
    def __init__(self):
        self.store = ObjectStoreFactory().store()
        self.state = InMemoryLinkState(NoOpFederationManager(), self.store)
        self.node = self.state.create_node("owner", "owner", b"key", 30)
        self.connections = Connections()

    def admits(self, instance, call):
        return self.connections.admit(self.state, self.node, instance, call)

    def connects(self, instance):
        is_admitted = self.admits(instance, ActivateNodeRequest())
        return is_admitted and self.state.activate_node(self.node, 30)

    def deliver(self):
        for message in (REQUEST, REPLY):
            self.store.preregister(1, ObjectTree(object_id=message))
        self.connections.delivered(self.node, REQUEST)


@pytest.fixture
def link():
    link = Link()
    assert link.connects("here")
    return link


def test_a_killed_site_connects_at_once_and_its_half_sent_reply_is_withdrawn(link):
    assert not link.state.activate_node(link.node, 30)  # as Flower alone has it
    link.deliver()
    assert link.admits("here", PUSH) and link.connects("here")
    assert REQUEST not in link.store and REPLY not in link.store


@pytest.mark.parametrize("other", ["there", None])
def test_of_two_sites_with_one_key_only_one_ever_works(link, other):
    assert not link.connects(other) and not link.admits(other, PULL)
    assert link.admits("here", PULL)
    link.state.deactivate_node(link.node)  # as after a minute's silence
    assert link.connects(other) and link.admits(other, PULL)
    assert not link.admits("here", PULL) and not link.connects("here")


def test_a_supernode_that_names_no_lock_cannot_displace_another():
    link = Link()
    assert link.connects(None) and not link.connects(None)


@pytest.mark.parametrize("has_replied", [False, True])
def test_a_node_that_asks_for_more_without_replying_has_lost_its_request(link, has_replied):
    link.deliver()
    for call in [PUSH] * has_replied + [PULL]:
        assert link.admits("here", call)
    assert (REQUEST in link.store) == has_replied and REPLY in link.store


def test_a_copy_of_a_folder_is_another_instance(tmp_path):
    (lock := tmp_path / "lock").touch()
    shutil.copy2(lock, copy := tmp_path / "copy")
    assert instance_of(lock) == instance_of(lock) != instance_of(copy)


def test_no_inherited_variable_undoes_the_gate(monkeypatch):
    unsafe = {"FORWARDED_ALLOW_IPS", "FLWR_INTERNAL_GRPC_CONTROL_API"}
    unsafe.add("FLWR_INTERNAL_GRPC_FLEET_API")
    for name in [*unsafe, "FLWR_HOME"]:
        monkeypatch.setenv(name, "1")
    drop_unsafe_variables()
    assert not unsafe & os.environ.keys() and "FLWR_HOME" in os.environ


def test_an_idle_site_asks_hardly_more_often_than_flowers_own():
    waited, polls = 0, 0
    while waited < 600:
        waited, polls = waited + poll_interval(waited, 3), polls + 1
    assert 200 < polls < 225
