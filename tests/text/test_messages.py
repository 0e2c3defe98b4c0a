import copy

import pytest

from zoo.text.messages import with_decoded_arguments


def calling(arguments):
    call = {"id": "a", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call, "not a call"]}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [('{"days": 2}', {"days": 2}), ("", {}), (None, {}), ({"days": 2}, {"days": 2}), ('{"da', '{"da')],
)
def test_arguments_in_json_are_decoded_in_a_copy(arguments, expected):
    message = calling(arguments)
    original = copy.deepcopy(message)
    assert with_decoded_arguments(message) == calling(expected)
    assert message == original


def test_a_message_without_calls_gains_none():
    message = {"role": "user", "content": "Rain?"}
    assert with_decoded_arguments(message) == message
