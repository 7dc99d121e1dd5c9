"""From a request's wishes on reasoning to the variables of a chat template."""

from typing import Any

from stillshape.pipelines.text.tokenizer import Tokenizer
from stillshape.server.errors import ApiError, blaming
from stillshape.server.inner import ChatRequest

_REASONING_SIGNS = ("<think>", "</think>", "[THINK]", "<|channel|>")  # in the template of a model that reasons


def reasoning_variables(tokenizer: Tokenizer, effort: str | None, chat: ChatRequest | None) -> dict[str, Any]:
    """For a model that does not reason, "none" is true already. A plain prompt passes through no template."""
    if effort is None and not (chat and chat.thinks):
        return {}
    param = chat.names.get("reasoning_effort", "reasoning_effort") if chat else "reasoning_effort"
    with blaming(param):
        template = tokenizer.chat_template if tokenizer.has_chat_template else None
    names, literals = (template.names, template.literals) if template else (set(), [])
    switch = {"enable_thinking": effort != "none"} if "enable_thinking" in names else {}
    if chat:
        asked_for = switch if chat.thinks else {}
        if effort == "none" and switch:
            return switch
        if effort not in (None, "none") and "reasoning_effort" in names:
            return {**asked_for, "reasoning_effort": effort}
        if effort in (None, chat.usual_effort):
            return asked_for
    has_signs = any(sign in literal for literal in literals for sign in _REASONING_SIGNS)
    if effort == "none" and not (has_signs or names & {"enable_thinking", "reasoning_effort"}):
        return {}
    reason = (
        "The model reasons, and that cannot be turned off here."
        if effort == "none"
        else "The model has no such setting."
    )
    asked = "disabled" if param == "thinking" else effort
    raise ApiError(400, f"{param} cannot be {asked!r}. {reason}", param, "unsupported_parameter")
