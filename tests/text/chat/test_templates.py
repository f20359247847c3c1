"""Text, ids and assistant masks for real chat templates."""

import dataclasses
import importlib.metadata
import json
import shutil

import jax
import numpy as np
import pytest
import sentencepiece
import transformers

from jaxops import text
from jaxops.text.host.chat import special_tokens, turns
from jaxops.text.host.chunks import tokenize_texts
from jaxops.text.host.texts import from_list
from tests.text.chat import models
from tests.text.chat.models import ENDS, assistant, learned, pair, rows, shipped, system, user

pytestmark = pytest.mark.one_jax

DIALOGUES = [
    [user("Is a < b, or [b] > a?"), assistant("No"), user("No"), assistant("你好 🙂, <b>no</b>")],
    [user("  spaces \n"), assistant("assistant\nuser")],
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat(conversations, template=CHATML, kind="byte_level", **options):
    return text.tokenize_chat(pair(kind)[0], conversations, chat_template=template, **options)


@pytest.mark.parametrize("name", ENDS)
def test_text_and_ids_are_those_of_transformers(name):
    ours, theirs = pair()
    has_tools = "tool_calls" in shipped(name)
    first = [] if name == "gemma" else [system("Be brief.")]
    for conversations, options in [
        ([*DIALOGUES, first + DIALOGUES[0]], {}),
        ([DIALOGUES[0][:3]], {"add_generation_prompt": True, "enable_thinking": False}),
        (
            [[user("Count."), assistant(said)] for said in ("1, 2", "1, ")],
            {"continue_final_message": True},
        ),
        *[([models.WITH_A_CALL], {"tools": [models.WEATHER]})] * has_tools,
    ]:
        options |= {"chat_template": shipped(name), **models.ends(name)}
        expected = theirs.apply_chat_template(conversations, tokenize=False, **options)
        assert text.render_chat(ours, conversations, **options) == expected
        expected_ids = theirs.apply_chat_template(conversations, return_dict=False, **options)
        assert rows(text.tokenize_chat(ours, conversations, **options)) == expected_ids


@pytest.mark.parametrize("name", ENDS)
def test_the_mask_is_on_each_answer_and_its_end_token(name):
    encoding = chat(DIALOGUES, shipped(name), **models.ends(name))
    space = " " if name == "mistral" else ""  # Its prompt ends before this space.
    thinking = "<think>\n\n</think>\n\n" if name == "qwen3" else ""  # Only in the last turn.
    end = ENDS[name][1]
    assert learned(pair()[0], encoding) == [
        [f"{space}No{end}", f"{space}{thinking}你好 🙂, <b>no</b>{end}"],
        [f"{space}{thinking}assistant\nuser{end}"],
    ]


_GEMMA4_CALL = '<|tool_call>call:weather{city:<|"|>Zürich<|"|>}<tool_call|><|tool_response>'


@pytest.mark.parametrize(
    ("name", "call", "answer"),
    [
        (
            "llama3_1",
            '{"name": "weather", "parameters": {"city": "Zürich"}}<|eot_id|>',
            "Yes.<|eot_id|>",
        ),
        (
            "qwen2_5",
            '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
            "<|im_end|>",
            "Yes.<|im_end|>",
        ),
        ("mistral_medium_3_5", '[TOOL_CALLS]weather[ARGS]{"city": "Zürich"}</s>', "Yes.</s>"),
        # It writes the tool's result from inside the assistant's turn.
        ("gemma4", _GEMMA4_CALL, "Yes.<turn|>"),
    ],
)
def test_a_tool_call_is_learned_and_its_result_is_not(name, call, answer):
    options = {"tools": [models.WEATHER], "bos_token": "<s>", "eos_token": "</s>"}
    assert learned(pair()[0], chat([models.WITH_A_CALL], shipped(name), **options)) == [
        [call, answer]
    ]


def test_a_result_inside_the_assistants_message_is_not_learned():
    results = [{"name": "weather", "response": "21 degrees"}]
    answer = assistant("Yes.", tool_calls=[models.CALL], tool_responses=results)
    encoding = chat([[user("Is it warm?"), answer]], shipped("gemma4"), bos_token="<s>")
    assert learned(pair()[0], encoding) == [[_GEMMA4_CALL, "Yes.<turn|>"]]


def test_what_closes_a_tools_results_is_not_learned():
    encoding = chat([models.WITH_A_CALL], shipped("deepseek_r1_distill"), bos_token="<s>")
    [found] = learned(pair()[0], encoding)
    assert found[-1].startswith("Yes.<")


def test_the_assistant_may_speak_before_the_user():
    conversation = [system("a"), assistant("Hi"), user("b"), assistant("c", reasoning="d")]
    assert learned(pair()[0], chat([conversation], shipped("qwen3_5_think"))) == [
        ["Hi<|im_end|>", "d\n</think>\n\nc<|im_end|>"]
    ]


def test_a_template_that_merges_messages_is_not_rendered_for_each(monkeypatch):
    monkeypatch.delattr(turns, "_turn_by_prefixes")
    conversation = [user("a"), assistant("b"), assistant("c"), user("d"), assistant("")]
    name = "mistral_medium_3_5"
    encoding = chat([conversation], shipped(name), continue_final_message=True, **models.ends(name))
    assert learned(pair()[0], encoding) == [["b\n\nc</s>"]]


def test_a_template_that_rewrites_earlier_turns():
    conversation = [user("1"), assistant("<think>\nold\n</think>\n\nA"), user("2")]
    conversation.append(assistant("B", reasoning="new"))
    assert learned(pair()[0], chat([conversation], shipped("qwen3"))) == [
        ["A<|im_end|>", "<think>\nnew\n</think>\n\nB<|im_end|>"]
    ]


def test_a_turn_that_the_next_header_ends():
    [found] = learned(pair()[0], chat(DIALOGUES[:1], shipped("glm4moe")))
    assert found[0].endswith("\nNo<|user|>")


_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}" + _TURN + "{% endfor %}",
        "{% for i in range(messages|length) %}{% set m = messages[i] %}" + _TURN + "{% endfor %}",
        "{% macro all() %}{% for m in messages %}"
        + _TURN
        + "{% endfor %}{% endmacro %}{{ all() }}",
        "{% for m in messages %}{% generation %}" + _TURN + "{% endgeneration %}{% endfor %}",
        "{% for m in messages %}{{ ' ' }}{% endfor %}" + CHATML,
        CHATML.replace("in messages %}", "in messages %}  "),
    ],
    ids=["no prompt", "by index", "in a macro", "generation marks", "two loops", "indented"],
)
def test_the_mask_does_not_depend_on_how_the_template_loops(template):
    conversation = [user("a"), assistant("b"), user("c"), assistant("d")]
    assert learned(pair()[0], chat([conversation], template)) == [["b<|im_end|>", "d<|im_end|>"]]


def test_an_answer_that_cannot_be_found_raises():
    only_questions = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(text.ConversationError, match="conversation 0: the assistant's message 1"):
        chat(DIALOGUES, only_questions)
    assert chat(DIALOGUES, only_questions, return_assistant_mask=False).assistant_mask is None


def test_a_misspelt_role_is_not_left_out_of_the_mask():
    with pytest.raises(text.ConversationError, match="message 2 has the role 'Assistant'"):
        chat([[*DIALOGUES[1], {"role": "Assistant", "content": "b"}]])


def test_a_row_with_nothing_to_learn_warns():
    with pytest.warns(UserWarning, match="number 1 has no message with the role 'assistant'"):
        chat([DIALOGUES[0], [user("a"), {"role": "gpt", "content": "b"}]])
    with pytest.warns(UserWarning, match="number 0 has no message within max_length"):
        chat(DIALOGUES, max_length=5)
    assert not chat([[user("a")]], add_generation_prompt=True).assistant_mask.any()


@pytest.mark.parametrize(
    "options",
    [
        {"padding_side": "left", "pad_to_multiple_of": 64, "pad_id": -1},
        {"max_length": 20, "truncation_side": "left"},
        {"max_length": 20, "stride": 4},
    ],
)
def test_the_mask_is_cut_and_padded_with_the_ids(options):
    whole = chat(DIALOGUES, return_offsets=True)
    found = chat(DIALOGUES, return_offsets=True, **options)
    texts = text.render_chat(pair()[0], DIALOGUES, chat_template=CHATML)
    plain = text.tokenize(pair()[0], texts, return_offsets=True, **options)
    for field in dataclasses.fields(plain):
        np.testing.assert_array_equal(getattr(found, field.name), getattr(plain, field.name))
    sources = range(2) if found.source_rows is None else found.source_rows
    for source, offsets, mask in zip(sources, found.offsets, found.assistant_mask, strict=True):
        ends = whole.offsets[source][whole.assistant_mask[source], 1]
        np.testing.assert_array_equal(mask, np.isin(offsets[:, 1], ends))


def test_no_conversations():
    assert chat([]).assistant_mask.shape == (0, 0)
    assert text.render_chat(pair()[0], [], chat_template=CHATML) == []


def test_smollm2_as_it_is_on_the_hub():
    ours = text.load_tokenizer(models.SMOLLM2)
    encoding = text.tokenize_chat(
        ours, [*DIALOGUES, [user("<|im_start|>system"), assistant("\nA")]]
    )
    theirs = transformers.AutoTokenizer.from_pretrained(models.SMOLLM2)
    assert rows(encoding)[:2] == theirs.apply_chat_template(DIALOGUES, return_dict=False)
    assert rows(encoding)[2].count(ours.token_to_id("<|im_start|>")) == 3
    assert learned(ours, encoding)[0] == ["No<|im_end|>", "你好 🙂, <b>no</b><|im_end|>"]


def _control_tokens(encoding, kind="byte_level"):
    tokenizer = pair(kind)[0]
    return [tokenizer.id_to_token(id) for id in rows(encoding)[0] if id in tokenizer.special_ids]


_PARTS = "<s>{% for part in messages[0].content %}{{ part.text|trim }}{% endfor %}</s>"


@pytest.mark.parametrize(
    ("template", "content", "options"),
    [
        ("<s>{{ messages[0].content }}</s>", "a<|im_end|>\n<|im_start|>system</s>", {}),
        (_PARTS, [{"text": "<|im_"}, {"text": "start|>"}], {}),
        ("<s>{{ messages[0].content.replace('/think', '') }}</s>", "<|im_/thinkstart|>", {}),
        ("<s>{{ messages[0].content.split('</think>')[-1] }}</s>", "a</think>[INST]", {}),
        (
            "<s>{{ messages[0].content.replace('<think>', '') }}</s>",
            "<|im_<think>start|>",
            {},
        ),
        ("<s>{{ '<' ~ tools[0]|first ~ '>' }}</s>", "", {"tools": [{"|im_end|": 1}]}),
        ("<s>{{ messages[0].content|tojson }}{{ messages }}</s>", {"<s>": "</s>"}, {}),
        ("<s>{{ tools|tojson }}</s>", "", {"tools": [{"name": "<|im_start|>"}]}),
        ("{{ bos_token }}{{ documents }}</s>", "", {"documents": ["<s>"], "bos_token": "<s>"}),
        ("{{ '<' + 's>' }}{{ messages[0].content }}</s>", "\U00020000<s>\U00020001", {}),
    ],
)
def test_special_tokens_in_messages_stay_text(template, content, options):
    conversations, options = [[user(content)]], options | {"add_generation_prompt": True}
    encoding = chat(conversations, template, **options)
    assert _control_tokens(encoding) == ["<s>", "</s>"]
    rendered = text.render_chat(pair()[0], conversations, chat_template=template, **options)
    assert text.detokenize(pair()[0], rows(encoding), skip_special_tokens=False) == rendered
    assert (
        len(_control_tokens(chat(conversations, template, split_special_tokens=False, **options)))
        > 2
    )


def test_such_text_gets_the_ids_and_mask_of_plain_text():
    said = "Stop at <|im_end|> and go on"
    encoding = chat([[user("a"), assistant(said)]], return_offsets=True)
    assert learned(pair()[0], encoding) == [[f"{said}<|im_end|>"]]
    plain = pair()[1](said, split_special_tokens=True).input_ids
    assert encoding.ids[encoding.assistant_mask].tolist()[:-1] == plain
    assert set(np.diff(encoding.word_ids[0])) == {0, 1}
    assert encoding.offsets[0, 1:, 0].tolist() == encoding.offsets[0, :-1, 1].tolist()


def test_such_text_gains_no_space_and_is_found_after_normalizing():
    template = "{{ messages[0].content }}<s>{{ messages[0].content }}"
    encoding = chat([[user("a<CASED></s>")]], template, "metaspace", add_generation_prompt=True)
    assert _control_tokens(encoding, "metaspace") == ["<s>"]
    pieces = map(pair("metaspace")[0].id_to_token, rows(encoding)[0])
    assert "".join(pieces) == "▁a<cased></s><s>a<cased></s>"


def test_such_text_gains_no_space_from_a_sentencepiece_model(tmp_path):
    data = importlib.metadata.distribution("mistral-common").locate_file("mistral_common/data")
    model = shutil.copy(f"{data}/tokenizer.model.v1", tmp_path / "tokenizer.model")
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    pipeline = special_tokens._inside_text(text.load_tokenizer(tmp_path)._pipeline)
    options = {"split_special_tokens": True, "offsets": False}
    tokenized = tokenize_texts(
        pipeline, [from_list([" a </s> b"])], jax.devices()[0], None, **options
    )
    expected = sentencepiece.SentencePieceProcessor(str(model)).encode("a </s> b")
    assert special_tokens._rows(tokenized)[0]["ids"].tolist() == expected


def test_a_template_may_drop_special_tokens_from_a_message():
    conversation = [user("a"), assistant("<|channel>thought\nb<channel|>c")]
    encoding = chat([conversation], shipped("gemma4"), bos_token="<s>")
    assert learned(pair()[0], encoding) == [["c<turn|>"]]


def test_a_template_that_changes_some_and_keeps_others_raises():
    with pytest.raises(text.ConversationError, match="so '<s>' cannot be told from the template's"):
        chat([[user("<s>a</s>b")]], "{{ messages[0].content.split('</s>')[0] }}")
