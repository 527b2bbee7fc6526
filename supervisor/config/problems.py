"""The error for one bad key. The reader adds the name of the file."""

DEEPEST = 100  # the most levels to which values, or groups, may be nested
_LONGEST_QUOTE = 300


class BadKey(Exception):
    def __init__(self, key: str, problem: str) -> None:
        self.key = key.removeprefix(".")  # the table at the top of the file has no name
        super().__init__(f"{abridge(self.key)}: {abridge(problem)}")


def abridge(text: str) -> str:
    half = _LONGEST_QUOTE // 2
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:half]}...{text[-half:]}"
