"""The exported helpers for lists of messages."""

from openai.types.chat import ChatCompletionMessage

from llmclient import (
    ChatMessage,
    format_history_as_prompt,
    merge_system_messages,
    split_system_and_conversation,
    to_messages,
)

HI, HELLO = ChatMessage("user", "Hi"), ChatMessage("assistant", "Hello")
LATE = ChatMessage("system", "Rhyme.")
PROMPT = [
    {"role": "system", "content": "One."},
    ChatMessage("developer", ["Two.", "Three."]),
    HI,
    LATE,
    HELLO,
]


def test_to_messages_reads_strings_dicts_and_sdk_objects():
    assert to_messages("User: Hi") == [ChatMessage("user", "User: Hi")]
    mixed = (
        {"role": "developer", "content": "Rhyme."},
        HI,
        ChatCompletionMessage(role="assistant", content="Hello"),
    )
    assert to_messages(mixed) == [LATE, HI, HELLO]


def test_to_messages_gives_a_new_list():
    given = [HI]
    assert to_messages(given) is not given


def test_merging_joins_only_the_preamble():
    assert merge_system_messages(PROMPT) == [ChatMessage("system", "One.\n\nTwo.\n\nThree."), HI, LATE, HELLO]
    assert merge_system_messages([HI, LATE, LATE]) == [HI, LATE, LATE]
    assert merge_system_messages([]) == []


def test_splitting_peels_off_every_system_message():
    system, conversation = split_system_and_conversation(PROMPT, "Unused.")
    assert (system, conversation) == ("One.\n\nTwo.\n\nThree.\n\nRhyme.", [HI, HELLO])


def test_splitting_uses_the_fallback_only_when_there_is_no_system_message():
    assert split_system_and_conversation([HI], fallback_system="Spare.") == ("Spare.", [HI])
    assert split_system_and_conversation([HI]) == (None, [HI])


def test_a_transcript_labels_each_turn():
    assert format_history_as_prompt([HI, HELLO]) == "User: Hi\n\nAssistant: Hello"


def test_a_transcript_keeps_a_users_parts_apart_and_an_answers_together():
    turns = [ChatMessage("user", ["Look", "here"]), ChatMessage("assistant", ["Hel", "lo"])]
    assert format_history_as_prompt(turns) == "User: Look\n\nhere\n\nAssistant: Hello"
