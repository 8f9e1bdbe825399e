"""The errors that cross the engine's boundary. All survive pickling, since the engine has its own process."""


class BadInputError(ValueError):
    """A caller sent something unusable. The message names the cause and is safe to show to that caller."""


class EngineFullError(RuntimeError):
    """The engine has no free call slot."""


class EngineFaultError(RuntimeError):
    """A conversation failed through no fault of its caller."""

    @classmethod
    def caused_by(cls, error: BaseException) -> "EngineFaultError":
        """Names only the type of `error`, whose text may not be safe to show a caller. The log has the rest."""
        fault = cls(f"The engine failed with {type(error).__name__}.")
        fault.__cause__ = error
        return fault


class EngineLostError(EngineFaultError):
    """The engine's process has died or hung, with all its conversations."""


class StartupError(RuntimeError):
    """The engine or server cannot start. `cause` says why, and `fix` what the operator can do."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"
