"""Links over TCP, and the messages between hosts: data, or code that is signed."""

import io
import pickle
import socket
import struct
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loaders.errors import CheckpointError
from loaders.files.companions import TextFiles
from parallel.communicator import Unsendable
from parallel.transport import data, sockets
from parallel.transport.messages import Direction, Message, RemoteMailbox
from parallel.transport.segment import Aborted, Segment, library
from parallel.transport.signing import KEY_VARIABLE, ClusterKey
from parallel.transport.sockets import SocketLink, Sockets
from parallel.transport.vocabulary import NotData
from zoo.client.vocabulary import allow_zoo
from zoo.core.prompt import Prompt
from zoo.engine.readers import read_logprobs
from zoo.engine.sampling.params import SamplingParams
from zoo.rank import models, saving

KEY = "k" * 32

allow_zoo()


def through_data(value, with_functions=False):
    file = io.BytesIO()
    data.dump(data.to_tree(value, with_functions), file)
    return data.loads(file.getbuffer(), with_functions)


@pytest.fixture
def ends():
    pair = [Sockets(rank, "127.0.0.1", connect_timeout=10) for rank in range(2)]
    for rank, end in enumerate(pair):
        end.start(local_ranks=[rank])
    yield pair
    for end in pair:
        end.close()


@pytest.fixture
def links(ends):
    return [SocketLink(ends[rank], 7, 1 - rank, ends[1 - rank].endpoint) for rank in range(2)]


def take(link):
    record = torch.empty(link.read_length(), dtype=torch.uint8)
    link.read(record)
    return record


def test_a_record_crosses_while_the_receiver_does_nothing_and_nothing_comes_back(links):
    record = torch.arange(4_000_000, dtype=torch.int32)  # more than the buffers of both sockets hold
    links[0].write(record)
    links[0].flush()
    with pytest.raises(BlockingIOError):
        links[0]._connection.recv(1, socket.MSG_DONTWAIT)
    assert links[1]._connection is None
    assert torch.equal(take(links[1]).view(torch.int32), record)


def test_records_that_wait_for_room_stay_in_order(links, monkeypatch):
    monkeypatch.setattr(sockets, "_READ_AHEAD_BYTES", 1)
    lengths = [3_000_000, 0, 1, 5_000_000, 5_000_000, 2]
    for value, length in enumerate(lengths):
        links[0].write(torch.full([length], value, dtype=torch.uint8))
    for value, length in enumerate(lengths):
        assert torch.equal(take(links[1]), torch.full([length], value, dtype=torch.uint8))


def test_what_a_rank_sent_before_it_closed_arrives_and_then_its_loss_is_reported(ends, links):
    links[0].write(torch.ones(3, dtype=torch.uint8))
    ends[0].close()
    assert take(links[1]).tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="connection from rank 0"):
        take(links[1])
    assert ends[1].lost_ranks == {0}
    with pytest.raises(RuntimeError, match="connection to rank 0 at 127.0.0.1"):
        links[1].write(torch.ones(1))


def test_an_abort_ends_a_wait(ends, links):
    threading.Timer(0.05, ends[1].abort).start()
    with pytest.raises(Aborted):
        take(links[1])


def test_a_connection_without_the_token_or_from_a_false_neighbour_is_dropped(ends, links):
    address, port, token = ends[1].endpoint
    for greeting, source in ((bytes(32), 7, 0), address), ((bytes.fromhex(token), 7, 1), "127.0.0.2"):
        with socket.create_connection((address, port), 10, (source, 0)) as stranger:
            stranger.sendall(struct.pack("<32sqq", *greeting))
            assert stranger.recv(1) == b""
    links[0].write(torch.ones(1, dtype=torch.uint8))
    assert take(links[1]).tolist() == [1]


PLAIN_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@settings(max_examples=30)
@given(PLAIN_VALUES)
def test_plain_values_arrive_as_they_were(value):
    assert repr(through_data(value)) == repr(value)


def test_the_standard_classes_and_zoos_records_arrive_as_they_were():
    values = [
        ("function", "os:system"),  # which only looks like a node
        {(1, 2): {3}, frozenset([4]): range(1, 9, 2), None: slice(2), 1j: ...},
        [Counter("aab"), defaultdict(list, a=[1]), Path("a/b"), torch.Size([2]), torch.bfloat16],
        [torch.arange(6).view(2, 3).T, torch.ones(0, 2), torch.tensor(1.5, dtype=torch.bfloat16)],
        [np.arange(6).reshape(2, 3).T, np.zeros((0, 2)), np.float32(2), np.zeros(1, [("a", "<i4")])],
        [SamplingParams(top_k=3), Prompt([1, 2], torch.ones(2, 1), adapter=4)],
    ]
    assert repr(through_data(values)) == repr(values)


@dataclass(eq=False)
class PromptOfAUsersFamily(Prompt):
    voice: int = 0


def test_a_users_prompt_class_is_data_and_a_shared_value_stays_shared():
    prompt = PromptOfAUsersFamily([1], voice=3)
    first, second = through_data([prompt, prompt])
    assert first is second and type(first) is PromptOfAUsersFamily and first.voice == 3


class ForeignError(KeyError):
    pass


def test_an_error_keeps_its_class_or_else_its_text():
    missing = FileNotFoundError(2, "No such file", "a.json")
    missing.add_note("a note")
    for error in missing, CheckpointError("damaged"), UnicodeDecodeError("utf-8", b"a", 0, 1, "bad"):
        arrived = through_data(error)
        assert (type(arrived), str(arrived)) == (type(error), str(error))
    assert through_data(missing).__notes__ == ["a note"]
    assert repr(through_data(ForeignError(1))) == "KeyError('ForeignError: 1')"
    assert repr(through_data(SystemExit(1))) == "RuntimeError('SystemExit: 1')"
    assert str(through_data(ValueError(len))) == str(len)


def test_only_a_call_names_functions():
    call = (models.invoke, torch.optim.AdamW, partial(read_logprobs, 101, top=2))
    assert repr(through_data(call, with_functions=True)) == repr(call)
    for function in call:
        with pytest.raises(NotData):
            data.to_tree(function, with_functions=False)
        with pytest.raises(NotData):
            data.loads(pickle.dumps(data.to_tree(function, with_functions=True)), with_functions=False)


def test_code_and_foreign_objects_are_not_written_as_data():
    cycle = []
    cycle.append(cycle)
    values = [lambda: 0, len, Path, object(), cycle, np.array([len]), torch.ones(1).to_sparse()]
    values += [partial(saving.write, None), partial(read_logprobs, models.invoke), defaultdict(lambda: 0)]
    for value in values:
        with pytest.raises(NotData):
            data.to_tree(value, with_functions=True)


class Marking:
    """Makes a file when it is unpickled."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


def test_nothing_outside_the_vocabulary_is_read(tmp_path):
    marker = tmp_path / "marker"
    escaping_files = data.to_tree(TextFiles(tmp_path, {"../marker": b""}), with_functions=False)
    trees = [
        Marking(marker),
        SamplingParams(),  # as pickle would write it
        ("function", "builtins:open"),
        ("function", "zoo.rank.models:invoke.__globals__"),
        ("function", "zoo.rank.models:start"),
        ("partial", "builtins:getattr", [[], ("dict", [], [])]),
        ("partial", "zoo.rank.saving:write", [[], ("dict", [], [])]),
        ("partial", "zoo.engine.readers:read_scores", [[("function", "zoo.rank.saving:write")], {}]),
        ("converted", "io:FileIO", [str(marker), "w"]),
        ("converted", "numpy:ndarray", [bytearray(8), "|O", [1]]),
        ("converted", "torch:Tensor", [bytearray(4), "torch.float32", [1000]]),
        ("record", "pstats:FunctionProfile", [0] * 7),
        ("record", "zoo.rank.saving:Path", []),  # which that module has imported
        ("record", "zoo.rank.saving:Export.__init__", []),
        ("record", "zoo.rank.runtime:Runtime", []),
        ("record", "zoo.core.prompt:Prompt", []),
        ("error", "builtins:SystemExit", ("tuple", []), ("dict", [], []), []),
        ("error", "zoo.core.prompt:Prompt", ("tuple", []), ("dict", [], []), []),
        escaping_files,
    ]
    for tree in trees:
        with pytest.raises(NotData):
            data.loads(pickle.dumps(tree), with_functions=True)
    assert not marker.exists()


def mailbox(monkeypatch, link, secret, place="here", key_mismatch=None):
    monkeypatch.setenv(KEY_VARIABLE, secret)
    directions = {"outgoing": Direction(place), "incoming": Direction(place)}
    return RemoteMailbox(
        link, 0, **directions, key=ClusterKey(), key_mismatch=key_mismatch, gives_calls=False
    )


@pytest.mark.parametrize(
    ("senders_key", "receivers_key", "place"),
    [(KEY.upper(), KEY, "here"), ("", "", "here"), ("short", "short", "here"), (KEY, KEY, "another job")],
)
def test_code_with_a_wrong_signature_is_not_run(
    links, monkeypatch, tmp_path, senders_key, receivers_key, place
):
    mailbox(monkeypatch, links[0], senders_key, place).post(Message(Marking(tmp_path / "marker"), False))
    with pytest.raises(RuntimeError, match=f"not signed with {KEY_VARIABLE}"):
        mailbox(monkeypatch, links[1], receivers_key).fetch()
    assert not (tmp_path / "marker").exists()


def test_signed_code_is_accepted_once(links, monkeypatch):
    mailbox(monkeypatch, links[0], KEY).post(Message(lambda: 3, False))
    record = take(links[1])
    links[0].write(record)
    links[0].write(record)
    receiver = mailbox(monkeypatch, links[1], KEY)
    assert receiver.fetch()() == 3
    with pytest.raises(RuntimeError, match="not signed"):
        receiver.fetch()


def test_a_refused_message_leaves_the_link_in_step(links, monkeypatch):
    sender = mailbox(monkeypatch, links[0], "", key_mismatch="this rank has none")
    with pytest.raises(Unsendable, match=f"<lambda> is code.*{KEY_VARIABLE}.*this rank has none"):
        sender.post(Message(lambda: 3, False))
    sender.post(Message([1], False))
    assert mailbox(monkeypatch, links[1], "").fetch() == [1]


@pytest.mark.skipif(library() is None, reason="needs a C compiler")
def test_no_other_file_is_taken_for_a_segment(tmp_path):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(OSError, match="no segment"):
        Segment(1, 2, str(tmp_path / "file"), spin=False)
    assert (tmp_path / "file").read_text() == "kept"
