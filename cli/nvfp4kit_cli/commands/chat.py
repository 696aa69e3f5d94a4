import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

import nvfp4kit
from nvfp4kit.errors import InputError, NVFP4KitError, PromptTooLong
from nvfp4kit_cli import display, options, session

HELP = """\
/clear       forget the conversation
/undo        forget the last question and its answer
/image FILE  add an image to the next message
/exit        leave, as Ctrl-D does
Ctrl-C stops an answer. End a line with \\ to go on in the next."""


@click.command()
@click.argument("checkpoint", type=options.PATH)
@session.generating(max_new_tokens=1024)
def chat(system: str | None, images: tuple[str, ...], **settings: Any) -> None:
    """Talk with CHECKPOINT. Each turn reuses the KV cache of those before it."""
    if sys.stdin is None:
        raise click.ClickException("standard input is closed")
    loader = session.Loader.taken_from(settings)
    with session.starting_up():
        conversation = _Conversation(*loader.load(), system, settings)
    conversation.images = list(map(Path, images))
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # A paste is one message.
        display.note("Ctrl-C stops an answer, Ctrl-D leaves, and /help lists the commands.")
    while True:
        try:
            if (text := _read(interactive)) is None or text.lower() in ("/exit", "/quit", "/bye"):
                return
            if text and not conversation.obey(text):
                conversation.answer(text)
        except (KeyboardInterrupt, NVFP4KitError) as error:
            if not interactive:
                raise
            display.note("" if isinstance(error, KeyboardInterrupt) else f"Error: {error}")


def _read(interactive: bool) -> str | None:
    """One message, or None at the end of the input."""
    lines: list[str] = []
    while True:
        prompt = "... " if lines else ">>> "
        if interactive and not sys.stdout.isatty():
            click.echo(prompt, nl=False, err=True)
        try:
            line = input(prompt if interactive and sys.stdout.isatty() else "").rstrip("\r")
        except EOFError:
            if interactive:
                click.echo(err=True)
            return "\n".join(lines) or None
        except UnicodeDecodeError as error:
            raise InputError(f"the input is not {error.encoding}: {error.reason}") from error
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            return "\n".join(lines).lstrip("\ufeff").strip()


@contextmanager
def _ctrl_c() -> Iterator[threading.Event]:
    """The first sets the event, since an exception would cost the KV cache. A second raises."""
    pressed = threading.Event()

    def handle(*_: Any) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    before = signal.signal(signal.SIGINT, handle)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)


class _Conversation:
    def __init__(
        self, model: Any, draft: Any, system: str | None, settings: session.Settings
    ) -> None:
        self._model, self._opening = model, session.opening(system)
        self._settings: session.Settings = settings | {"draft": draft, "reuse_cache": True}
        self._turns: list[dict[str, Any]] = []
        self.images: list[Path] = []  # for the next message
        # This checks the template and the settings, and traces the model before anything is typed.
        greeting = [*self._opening, session.message("Hi", [])]
        brief: session.Settings = {"max_new_tokens": min(settings["max_new_tokens"], 2)}
        nvfp4kit.generate(model, greeting, **self._settings | brief)

    def obey(self, text: str) -> bool:
        """Whether it was a command. A path such as /etc/hosts starts a message."""
        command, _, argument = text.partition(" ")
        command = command.lower()
        if command == "/image":
            if not (path := Path(argument.strip(" '\"")).expanduser()).is_file():
                raise InputError(f"/image needs a file, and {argument!r} is none")
            self.images.append(path)
        elif argument or not (command[0] == "/" and (command[1:].isalpha() or command == "/?")):
            return False
        elif command in ("/clear", "/undo"):
            del self._turns[-2 if command == "/undo" else 0 :]
            self.images = []
        else:
            display.note(HELP)
        return True

    def answer(self, text: str) -> None:
        asked, self.images = session.message(text, self.images), []
        with _ctrl_c() as pressed:

            def stream(_: int, piece: str) -> None:
                session.show_text(piece)
                if pressed.is_set():
                    raise StopIteration

            turns, found = self._turns, None
            while found is None:
                try:
                    messages = [*self._opening, *turns, asked]
                    found = nvfp4kit.generate(
                        self._model, messages, stream=stream, **self._settings
                    )
                except PromptTooLong:
                    if not turns:
                        raise
                    # Half goes at once: this turn reads the rest anew, and the next need not.
                    turns = turns[max(len(turns) // 4, 1) * 2 :]
        click.echo()
        if forgotten := len(self._turns) - len(turns):
            display.note(f"The context was full, so the first {forgotten} messages are forgotten.")
        if found.finish_reason == "length" or not found.text.strip():
            display.note(session.why_it_stopped(self._model, found, self._settings))
        self._turns = [*turns, asked, {"role": "assistant", "content": found.text}]
