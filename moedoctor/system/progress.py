"""How a long operation tells the command line what it is doing."""


class Reporter:
    """Receives the progress of a build or a download. This base class shows nothing."""

    def note(self, label: str, text: str) -> None:
        pass

    def working(self, activity: str) -> None:
        pass

    def progress(self, step: str, done: int, total: int) -> None:
        pass
