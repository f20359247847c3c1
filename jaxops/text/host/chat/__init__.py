"""From conversations to text and ids, through a model's chat template."""

from jaxops.text.host.chat.api import ChatEncoding, chat_rows, render_chat, tokenize_chat
from jaxops.text.host.chat.messages import ConversationError

__all__ = ["ChatEncoding", "ConversationError", "chat_rows", "render_chat", "tokenize_chat"]
