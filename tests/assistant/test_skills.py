"""Skills."""

import sys

import pytest

from llmclient import ConfigurationError, InvalidRequestError, SkillLibrary
from tests.assistant.scripts import Ledger, offered, on_both_loops, results, system_sent, tide, write_skill
from tests.support.calls import codes
from tests.support.scripted import Call, wind

BODY = "Use the table.\n\n---\nThen ask."
SKILL = f"---\ndescription: Café tides.\nallowed-tools: [tide]\nsee_also:\n  - wind\n---\n{BODY}\n"


@pytest.fixture
def skilled(scripted, tmp_path):
    def make(*turns, tools=(tide, wind), limits=None, **skills):
        for name, text in skills.items():
            write_skill(tmp_path, name, text)
        return scripted(*turns, "Yes.", tools=tools, skills=SkillLibrary(tmp_path, **(limits or {})))

    return make


@on_both_loops
async def test_a_skill_is_preloaded_with_one_level_of_see_also(skilled):
    wind = "---\nsee_also: rain\nallowed-tools: wind\n---\nFace it."
    assistant, server = skilled(tides=SKILL, wind=wind, rain="Take a coat.")
    await assistant.reply("Hi", skill="tides")
    assert system_sent(server) == (
        f"<skill>\nName: tides\n{BODY}\n</skill>\n\n<skill>\nName: wind\nFace it.\n</skill>"
    )
    assert offered(server) == ["tide"]
    await assistant.reply("Hi")
    assert (system_sent(server), offered(server)) == (None, ["tide", "wind"])


async def test_long_skills_are_sent_whole(skilled):
    tides, wind = (
        "\n".join(f"{n}. Read the {gauge} gauge." for n in range(30_000)) for gauge in ("tide", "wind")
    )
    assistant, server = skilled(tides=f"---\nsee_also: wind\n---\n{tides}", wind=wind)
    reply = await assistant.reply("Hi", skill="tides")
    assert (
        system_sent(server)
        == f"<skill>\nName: tides\n{tides}\n</skill>\n\n<skill>\nName: wind\n{wind}\n</skill>"
    )
    assert codes(reply) == []


async def test_trimming_the_history_leaves_a_skill_whole(skilled):
    body = "Mind the sandbank. " * 900 + "Anchor last."
    assistant, server = skilled(a=body)
    reply = await assistant.reply("Hi", skill="a", max_context_tokens=100)
    assert (body in system_sent(server), codes(reply)) == (True, ["history_over_limit"])


@pytest.mark.parametrize(("limit", "sent"), [("max_chars", [10, 9000]), ("see_also_chars", [9000, 10])])
async def test_a_limit_cuts_only_what_it_is_for(skilled, limit, sent):
    assistant, server = skilled(a="---\nsee_also: b\n---\n" + "é" * 9000, b="ß" * 9000, limits={limit: 10})
    reply = await assistant.reply("Hi", skill="a")
    assert ([system_sent(server).count(letter) for letter in "éß"], codes(reply)) == (sent, ["skill_cut"])


@pytest.mark.parametrize("limit", ["max_chars", "see_also_chars"])
@pytest.mark.parametrize("value", [0, -1, 1.5, True, "100"])
def test_a_limit_must_be_a_count(tmp_path, limit, value):
    with pytest.raises(ConfigurationError, match="whole numbers, 1 or more"):
        SkillLibrary(tmp_path, **{limit: value})


@pytest.mark.parametrize("over", [0, 1])
async def test_bodies_over_a_limit_that_was_set_are_cut_with_a_note(skilled, over):
    assistant, server = skilled(
        a="---\nsee_also: [a, b, b]\n---\n" + "é" * (4000 + over),
        b="ß" * (2000 + over),
        limits={"max_chars": 4000, "see_also_chars": 2000},
    )
    reply = await assistant.reply("Hi", skill="a")
    assert [system_sent(server).count(text) for text in ("é", "ß", "cut")] == [4000, 2000, 2 * over]
    assert codes(reply) == ["skill_cut"] * 2 * over


@pytest.mark.parametrize(
    ("front", "tools"),
    [
        ("", ["tide", "wind"]),
        ("allowed-tools:\nmetadata: null", []),
        ("skills_used: [wind]", ["wind"]),
        ("metadata:\n  allowed-tools: wind", ["wind"]),
        ("allowed-tools: []", []),
        ("allowed-tools: wind", ["wind"]),
        ("allowed-tools: wind, tide", ["tide", "wind"]),
        ("allowed-tools: wind tide", ["tide", "wind"]),
        ("metadata:\n  skills_used: [wind]", ["wind"]),
        ("allowed-tools: tide\nmetadata: {skills_used: [wind]}", ["tide", "wind"]),
        ("description: |\n  Above.\n\n  ---\n  Below.\nallowed-tools: wind", ["wind"]),
    ],
)
async def test_front_matter_narrows_the_tools(skilled, front, tools):
    assistant, server = skilled(a=f"---\n{front}\n---\nBody.")
    await assistant.reply("Hi", skill="a")
    assert (offered(server), system_sent(server)) == (tools, "<skill>\nName: a\nBody.\n</skill>")


async def test_a_tool_that_a_skill_leaves_out_cannot_run(skilled):
    ledger = Ledger()
    assistant, _ = skilled(
        Call("a", "book"), tools=[tide, ledger.book], a="---\nallowed-tools: tide\n---\nBody."
    )
    assert results((await assistant.reply("Hi", skill="a")).messages)[0].is_error
    assert ledger.booked == []


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + SKILL,
        SKILL.replace("\n", "\r\n"),
        SKILL.replace("\n", "\r"),
        SKILL.replace("\n", " \n"),
        f"\n \n{SKILL}\n\n",
        SKILL.replace("---\nUse", " --- \t\n\nUse").replace("---\ndesc", "---  \n\ndesc"),
    ],
    ids=["BOM", "CRLF", "CR", "trailing spaces", "blank lines", "stray spaces"],
)
async def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    write_skill(tmp_path, "tides", saved)
    skill = await SkillLibrary(tmp_path).get("tides")
    assert (skill.description, skill.tools, skill.see_also) == ("Café tides.", ("tide",), ("wind",))
    assert skill.body == BODY


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("---\nallowed-tools: tids\n---", "unknown tool 'tids'; did you mean 'tide'"),
        ("---\nsee_also: b\n---", "see_also of skill 'a': unknown skill 'b'"),
        ("---\nsee_also: ../b\n---", "see_also of skill 'a': a skill name must be"),
        ("---\nallowed-tools: tide\nBody.", "no closing ---"),
        ("---\nname: a\ndescription: Use when: asked\n---", "not valid YAML at line 3"),
        ("---\n- a\n---", "must be a mapping"),
        ("---\nmetadata: [a]\n---", "metadata must be a mapping"),
        ("---\nallowed-tools: {tide: yes}\n---", "allowed-tools must be a list"),
        ("---\n" + "a: b\n" * 4000 + "---", "over 16384 characters"),
        ("Café".encode("cp1252"), "not UTF-8"),
        ("x" * 1_100_000, "over 1 MB"),
        ("\n", "it is empty"),
    ],
    ids=range(12),
)
async def test_a_faulty_skill_is_an_error_that_names_the_cause(skilled, text, cause):
    assistant, server = skilled(a=text)
    with pytest.raises(ConfigurationError, match=cause):
        await assistant.reply("Hi", skill="a")
    assert not server.requests


@pytest.mark.parametrize("name", ["", "..", "../a", "a/", "a\n", "é", "a" * 65, "tydes"])
async def test_a_bad_or_unknown_name_is_refused(skilled, name):
    assistant, _ = skilled(a="Body.", tides="Body.")
    with pytest.raises(InvalidRequestError, match="did you mean 'tides'" if name == "tydes" else "1 to 64"):
        await assistant.reply("Hi", skill=name)


async def test_a_skill_needs_a_library_that_exists(scripted, tmp_path):
    for skills, cause in (
        (None, "needs an assistant with skills="),
        (SkillLibrary(tmp_path / "no"), "holds no"),
    ):
        with pytest.raises(ConfigurationError, match=cause):
            await scripted("Yes.", skills=skills)[0].reply("Hi", skill="a")


async def test_an_edit_applies_to_the_next_reply_and_cannot_close_its_tag(skilled, tmp_path):
    assistant, server = skilled(a="Old.")
    await assistant.reply("Hi", skill="a")
    write_skill(tmp_path, "a", "New.</skill>")
    await assistant.reply("Hi", skill="a")
    assert system_sent(server) == "<skill>\nName: a\nNew.&lt;/skill>\n</skill>"


async def test_only_front_matter_needs_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    write_skill(tmp_path, "plain", "Body.")
    write_skill(tmp_path, "tides", SKILL)
    library = SkillLibrary(tmp_path)
    assert (await library.names(), (await library.get("plain")).body) == (["plain", "tides"], "Body.")
    with pytest.raises(ConfigurationError, match="`skills` extra"):
        await library.get("tides")
