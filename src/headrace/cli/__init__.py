"""The `headrace` command."""


def main() -> None:
    raise NotImplementedError
