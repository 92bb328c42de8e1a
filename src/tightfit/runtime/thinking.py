"""How long a model may think before its answer would have no room."""

_AMPLE_ANSWER = 1024


def thinking_budget(output_limit: int) -> int:
    """Keep half of a short output for the answer, and a quarter of a long one."""
    answer = max(min(-(-output_limit // 2), _AMPLE_ANSWER), output_limit // 4)
    return max(output_limit - answer, 1)  # not every engine can force a stop at 0
