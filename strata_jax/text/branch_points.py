"""Where, in a chat prompt's ids, later prompts are likely to differ."""

import numpy as np

from strata_jax.text.chat import ChatTemplate
from strata_jax.text.tokenizer import Tokenizer

_TOOL_RESULT = "<tool_response>"


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def branch_points(prompt: np.ndarray, template: ChatTemplate, tokenizer: Tokenizer) -> list[int]:
    """The lengths of three beginnings, if the prompt is a chat:

    - up to the first user message, which a new session or a sub-agent shares
    - up to the last user message, which an edit of that message shares
    - up to the reply to that message, from which a template may drop reasoning
    """
    turn_ends = np.flatnonzero(np.isin(prompt, tokenizer.end_ids)).tolist()
    opening = template.user_opening if turn_ends else []
    if not opening:
        return []

    def is_question(start: int) -> bool:
        following = prompt[start : start + len(_TOOL_RESULT)].tolist()
        return not "".join(map(tokenizer.token_text, following)).startswith(_TOOL_RESULT)

    starts = [end + len(opening) for end in turn_ends if prompt[end : end + len(opening)].tolist() == opening]
    questions = list(filter(is_question, starts))
    if not questions:
        return []
    points = [questions[0], questions[-1]]
    if question_end := next((end for end in turn_ends if end >= questions[-1]), None):
        points.append(question_end + max(1, shared_length(prompt[question_end:], np.array(template.reply_opening))))
    return points
