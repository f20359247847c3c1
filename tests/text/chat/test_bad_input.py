"""Malformed conversations and arguments, and templates that must be stopped."""

import dataclasses
import importlib.metadata
import pickle
import sys

import numpy as np
import pytest

from jaxops import text
from jaxops.text.host.chat import limits
from tests.fuzz import harness, mutations
from tests.text.chat import models
from tests.text.chat.models import assistant, pair, shipped, user

pytestmark = pytest.mark.one_jax

HELLO = [[user("Hello")]]


def render(conversations=HELLO, template="{{ messages }}", **options):
    return text.render_chat(pair()[0], conversations, chat_template=template, **options)


def test_a_rejected_conversation_has_its_index_and_the_templates_message():
    with pytest.raises(text.ConversationError) as raised:
        render([[user("a")], [user("a"), user("b")]], shipped("gemma"))
    error = pickle.loads(pickle.dumps(raised.value))
    assert error.index == 1
    assert str(error).startswith(
        "conversation 1: the chat template failed: Conversation roles must"
    )


def _loop():
    content = []
    content.append(content)
    return content


@pytest.mark.parametrize(
    ("conversation", "message"),
    [
        ("Hello", "expected a list of messages, found str"),
        ([], "it has no messages"),
        (["Hello"], "message 0 is a str"),
        ([{"from": "human", "value": "a"}], r"no string as its 'role'; it has \['from', 'value'\]"),
        ([user(None)], "message 0 has no 'content'"),
        ([user("a\ud800")], r"messages\[0\]\['content'\] has a lone surrogate at character 1"),
        ([user(sys.stdout)], "which JSON does not have"),
        ([user(_loop())], "contains itself"),
    ],
)
def test_malformed_conversations(conversation, message):
    with pytest.raises(text.ConversationError, match=f"conversation 1: .*{message}"):
        render([*HELLO, conversation])


def test_messages_from_apis_and_tables_become_plain_data():
    @dataclasses.dataclass
    class Reply:
        role: str
        content: str
        tool_calls: None = None

    conversation = np.array([user(np.str_("a")), Reply("assistant", "b")], object)
    assert render([conversation]) == [str([user("a"), assistant("b")])]


def test_tools_for_each_conversation():
    assert render(HELLO * 2, "{{ tools }}", tools=[None, [{"a": 1}]]) == ["None", "[{'a': 1}]"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"conversations": HELLO[0]}, TypeError, r"is one conversation.*Pass \[messages\]"),
        ({"template": None}, ValueError, "this tokenizer has no chat template"),
        ({"template": "tool_use"}, ValueError, "must be the text of a Jinja template"),
        ({"template": "\n{% if %}"}, ValueError, "the chat template is malformed: line 2"),
        ({"template": "{{" + "(" * 5000}, ValueError, "the chat template is malformed"),
        ({"tools": [print]}, ValueError, "Pass its JSON schema"),
        ({"tools": [[], []]}, ValueError, "one for each of 1 conversations"),
        ({"add_generation_promt": True}, TypeError, "Did you mean `add_generation_prompt`"),
        ({"tokenize": True}, TypeError, "tokenize_chat gives ids"),
        ({"add_generation_prompt": True, "continue_final_message": True}, ValueError, "be False"),
        (
            {"template": "{{ 1 }}", "continue_final_message": True},
            ValueError,
            "leaves out the final",
        ),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        render(**options)


def test_without_jinja_the_error_names_the_extra(monkeypatch):
    render()
    monkeypatch.setitem(sys.modules, "jinja2", None)
    monkeypatch.delitem(sys.modules, "jaxops.text.host.chat.template")
    with pytest.raises(ImportError, match=r"pip install 'jaxops\[chat\]'"):
        render()


@pytest.mark.parametrize(
    "template",
    [
        "{% include path %}",
        "{% extends path %}",
        "{% import path as module %}",
        "{{ raise_exception.__globals__.json.codecs.open(path).read() }}",
        "{{ '{0.__globals__[json].codecs}'.format(raise_exception) }}",
        "{{ messages.append(1) }}",
        "{{ 'a'.encode('punycode') }}",
    ],
)
def test_a_template_reaches_no_file_and_changes_nothing(template, tmp_path):
    (path := tmp_path / "secret").write_text("secret")
    with pytest.raises(text.ConversationError, match=r"no loader|unsafe"):
        render(template=template, path=str(path))


def _repeated(start, step):
    loop = "{% for _ in range(200) %}{% set ns.x = " + step + " %}{% endfor %}"
    return "{% set ns = namespace(x=" + start + ") %}" + loop + "{{ ns.x }}"


_FOREVER = "{% for a in range(99999) %}{% for b in range(99999) TEST %}BODY{% endfor %}{% endfor %}"
_LONG = "{% set s = 'a' * 100000 %}"


@pytest.mark.parametrize(
    "template",
    [
        _FOREVER.replace("TEST", "").replace("BODY", ""),
        _FOREVER.replace("TEST", "if false").replace("BODY", ""),
        _LONG + _FOREVER.replace("TEST", "").replace("BODY", "{{ s }}"),
        _LONG
        + "{% set t %}"
        + _FOREVER.replace("TEST", "").replace("BODY", "{{ s }}")
        + "{% endset %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        _repeated("'a'", "ns.x + ns.x"),
        _repeated("'a'", "ns.x ~ ns.x"),
        _repeated("'a'", "[ns.x, ns.x]"),
        _repeated("'a'", "dict(a_vars=ns.x, b_vars=ns.x)").replace("ns.x }}", "ns.x is lower }}"),
        _repeated("'\\\\'", "ns.x|tojson"),
        _repeated("3", "ns.x * ns.x"),
        "{{ 9 ** (9 ** 99) }}",
        "{{ 10000000000 * 'a' }}",
        "{{ 'a'|center(10000000000) }}",
        "{{ 'a'.zfill(10000000000) }}",
        "{{ '%10000000000s' % 'a' }}",
        "{{ '%*s'|format(10000000000, 'a') }}",
        "{{ '{:>10000000000}'.format('a') }}",
        "{{ '{:{}}'.format('a', 10000000000) }}",
        "{{ [[1]]|tojson(indent=10000000000) }}",
        "{{ [1]|batch(10000000000, 0)|list }}",
        _LONG + "{{ s.replace('a', s) }}",
        _LONG + "{{ s|replace(new=s, old='a') }}",
        _LONG + "{{ s|map('upper')|join(s) }}",
        _LONG + "{{ s.join(s) }}",
        "{{ range(99999)|map('center', 1000000)|list }}",
        _repeated("['a']", "ns.x + ns.x"),
        _LONG + "{% set s = s * 4 %}" + "{% set t = s[1:] %}" * 100,
        _LONG + "{% set t = (s * 4)|list %}",
        _LONG + "{% set t = s.strip(s) %}",
        _LONG + "{% set t = s|int(base=16) // 7 %}",
    ],
)
def test_a_template_that_runs_or_grows_without_end_is_stopped(template, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.1)
    monkeypatch.setattr(limits, "MAX_CHARACTERS", 1 << 20)
    with (
        harness.capped(),
        pytest.raises(text.ConversationError, match=r"was stopped|format's width"),
    ):
        render(template=template)


def test_a_list_does_not_grow_with_the_namespaces_in_it():
    template = "{% set ns = namespace() %}{% set l = [ns] * 2 %}{% set ns.x = 'long' %}{{ l }}"
    assert render(template=template) == ["[<Namespace>, <Namespace>]"]


def test_the_limits_grow_with_the_conversation(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHARACTERS", 1000)
    [rendered] = render([[user("a" * 9999), assistant("b")] * 200], shipped("qwen3"))
    assert rendered.count("a" * 9999) == 200


def test_a_template_may_build_a_long_list_an_item_at_a_time():
    template = (
        "{% set ns = namespace(all=[]) %}{% for m in messages %}{% set ns.all = ns.all + [m] %}"
        "{% endfor %}{{ ns.all|length }}"
    )
    assert render([[user("a" * 1000)] * 5000], template) == ["5000"]


def test_damaged_templates_and_conversations_work_or_are_refused_clearly():
    tokenizer, sources = pair()[0], [shipped(name) for name in models.ENDS]
    options = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
    text.tokenize_chat(tokenizer, HELLO, chat_template=sources[0], **options)  # Compile it.

    def case(rng):
        source, conversation = rng.choice(sources), models.WITH_A_CALL
        if rng.random() < 0.3:
            source = mutations.mutate_bytes(rng, source.encode()).decode(errors="replace")
        else:
            conversation = mutations.mutate_json(rng, conversation, ["<|im_end|>", "[INST]"])
        arguments = {"chat_template": source, "tools": [models.WEATHER], **options}
        return harness.result_or_none(text.tokenize_chat, tokenizer, [conversation], **arguments)

    harness.fuzz(case, 150)


def test_a_control_token_that_the_tokenizer_cannot_find_is_not_taken_for_text():
    data = importlib.metadata.distribution("mistral-common").locate_file("mistral_common/data")
    tokenizer = text.load_tokenizer(f"{data}/tokenizer.model.v1")
    with pytest.raises(ValueError, match=r"writes '<s>'.*with_tokens\(\['<s>'\], special=True"):
        text.tokenize_chat(tokenizer, HELLO, chat_template="<s>{{ messages[0].content }}")
