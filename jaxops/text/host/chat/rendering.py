"""Reading the arguments of `render_chat` into a `Chat` for each conversation."""

import contextlib
import dataclasses
import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jaxops import _checks
from jaxops.text.host.chat.messages import (
    ConversationError,
    Message,
    Rendering,
    TemplateFailure,
    map_strings,
    plain_data,
    read_conversation,
)
from jaxops.text.host.texts import as_list
from jaxops.text.load.reading import one_line
from jaxops.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxops.text.host.chat.template import Template

# Keywords of `transformers`' `apply_chat_template`, which must not pass for a template's variable.
_FOREIGN_KEYWORDS = {
    "messages": "The messages are `conversations`.",
    "return_assistant_tokens_mask": "tokenize_chat always gives `assistant_mask`.",
    "return_dict": "tokenize_chat always gives an Encoding.",
    "return_tensors": "tokenize_chat always gives NumPy arrays.",
    "tokenize": "render_chat gives text, and tokenize_chat gives ids.",
    "truncation": "Pass max_length to tokenize_chat.",
}
_END_OF_MESSAGE = "Qzxj"  # No template writes this, or changes it.


@dataclasses.dataclass(frozen=True)
class Chat:
    """One conversation, with all else that its template sees."""

    template: "Template"
    messages: list[Message]
    variables: dict[str, Any]  # They may hold strangers' text, as tools and documents do.
    tokens: dict[str, Any]  # `bos_token` and the like, which count as part of the template.
    add_generation_prompt: bool
    continue_final_message: bool

    def render(self) -> Rendering:
        if not self.continue_final_message:
            return self.render_other(self.messages, self.add_generation_prompt)
        # Mark where the final message ends, to cut the text there.
        *earlier, final = self.messages
        marked, said = _with_end_marked(final)
        rendering = self.render_other([*earlier, marked], False)
        text, found, rest = rendering.text.rpartition(_END_OF_MESSAGE)
        if not found:
            raise ValueError("the template leaves out the final message, so it cannot be continued")
        if said and not rest.startswith(" "):  # The template trims messages.
            text = text.rstrip()
        return rendering.cut(len(text))

    def render_other(self, messages: list[Message], add_generation_prompt: bool) -> Rendering:
        variables = self.tokens | self.variables | {"add_generation_prompt": add_generation_prompt}
        return self.template.render(messages, variables)

    def with_strings(self, function: Callable[[str], str]) -> "Chat":
        """The same chat, with `function` applied to every string that is not the template's."""
        messages, values = map_strings(function, [self.messages, list(self.variables.values())])
        variables = dict(zip(self.variables, values, strict=True))
        return dataclasses.replace(self, messages=messages, variables=variables)


def _with_end_marked(message: Message) -> tuple[Message, str]:
    """A copy of `message` whose text ends in a mark and a space, and that text as it was."""
    message = map_strings(str, message)
    holder, key = message, "content"
    if isinstance(parts := message.get(key), list):
        texts = [part for part in parts if isinstance(part, dict) and "text" in part]
        holder, key = texts[-1] if texts else {}, "text"
    if not isinstance(said := holder.get(key), str):
        raise ValueError("its final message has no text to continue")
    holder[key] = f"{said}{_END_OF_MESSAGE} "
    return message, said


def read_chats(
    function: Callable[..., object],
    tokenizer: Tokenizer,
    conversations: Iterable[Any],
    *,
    add_generation_prompt: bool,
    continue_final_message: bool,
    tools: Any,
    chat_template: str | None,
    variables: Mapping[str, Any],
) -> Iterator[Chat]:
    """Check the arguments of the public `function`, and give a `Chat` for each conversation."""
    name = function.__name__
    add_generation_prompt = _checks.flag(name, "add_generation_prompt", add_generation_prompt)
    continues = _checks.flag(name, "continue_final_message", continue_final_message)
    if continues and add_generation_prompt:
        rule = "be False with add_generation_prompt=True, which begins a new message"
        raise ValueError(_checks.message(name, "continue_final_message", "is True", rule))
    conversations = as_list(name, "conversations", conversations, "lists of messages")
    if conversations and isinstance(conversations[0], Mapping) and "role" in conversations[0]:
        found, rule = "is one conversation", "be a list of conversations"
        raise TypeError(_checks.message(name, "conversations", found, rule, "Pass [messages]."))
    all_tools = _tools_of_each(name, tools, len(conversations))
    templates = {
        has_tools: _template(name, _source(name, tokenizer, chat_template, has_tools))
        for has_tools in {each is not None for each in all_tools}
    }
    for template in templates.values():
        _check_variable_names(function, variables.keys() - template.names)
    variables = {key: plain_data(value, f"{name}: `{key}`") for key, value in variables.items()}
    tokens = {key: value for key, value in variables.items() if key.endswith("_token")}
    others = {"documents": None} | {k: v for k, v in variables.items() if k not in tokens}
    tokens = {**tokenizer.named_tokens, **tokens}

    for index, (conversation, own_tools) in enumerate(zip(conversations, all_tools, strict=True)):
        with blame_conversation(index):
            messages = read_conversation(conversation)
            seen = others | {"tools": _read_tools(own_tools)}
        template = templates[own_tools is not None]
        yield Chat(template, messages, seen, tokens, add_generation_prompt, continues)


@contextlib.contextmanager
def blame_conversation(index: int) -> Iterator[None]:
    """Turn a `ValueError` or a template's failure into a `ConversationError`."""
    try:
        yield
    except TemplateFailure as error:
        raise ConversationError(index, f"the chat template failed: {error}") from None
    except ValueError as error:
        raise ConversationError(index, str(error)) from None


def _tools_of_each(function: str, tools: Any, count: int) -> list[Any]:
    if tools is None:
        return [None] * count
    tools = as_list(function, "tools", tools, "JSON schemas")
    if not tools or not all(isinstance(each, list | tuple | None) for each in tools):
        return [tools] * count
    if len(tools) != count:
        found, rule = f"has {len(tools)} lists", f"have one for each of {count} conversations"
        raise ValueError(_checks.message(function, "tools", found, rule))
    return tools


def _read_tools(tools: Any) -> list[Any] | None:
    tools = plain_data(tools, "tools")
    for index, tool in enumerate(tools or ()):
        if not isinstance(tool, dict):
            raise ValueError(f"tools[{index}] is a {type(tool).__name__}, not a JSON schema's dict")
    return tools


def _source(function: str, tokenizer: Tokenizer, given: object, has_tools: bool) -> str:
    """The template to use: `given`, the tokenizer's template of that name, or its default."""
    own = tokenizer.chat_template
    named = {"default": own} if isinstance(own, str) else own or {}
    if given is None:
        for name in ("tool_use", "default") if has_tools else ("default",):
            if name in named:
                return named[name]
        if not named:
            rule = "be given, since this tokenizer has no chat template"
            fix = "Base models have none: load the instruction-tuned model's tokenizer."
            raise ValueError(_checks.message(function, "chat_template", "is None", rule, fix))
    elif isinstance(given, str) and (given in named or "{" in given):
        return named.get(given, given)
    rule = "be the text of a Jinja template" + (f", or one of {sorted(named)}" if named else "")
    error = ValueError if isinstance(given, str | None) else TypeError
    raise error(_checks.message(function, "chat_template", f"is {given!r:.200}", rule))


def _template(function: str, source: str) -> "Template":
    try:
        from jaxops.text.host.chat.template import compile_template
    except ModuleNotFoundError as error:
        raise ImportError(f"{function} needs the chat extra: pip install 'jaxops[chat]'") from error
    try:
        return compile_template(source)
    except TemplateFailure as error:
        raise ValueError(one_line(f"{function}: the chat template is malformed: {error}")) from None


def _check_variable_names(function: Callable[..., object], unread: Iterable[str]) -> None:
    """A variable that the template never reads is harmless, unless it was meant as a keyword."""
    for name in unread:
        close = difflib.get_close_matches(name, function.__kwdefaults__ or (), n=1, cutoff=0.85)
        if fix := _FOREIGN_KEYWORDS.get(name) or (close and f"Did you mean `{close[0]}`?"):
            raise TypeError(f"{function.__name__} has no argument `{name}`. {fix}")
