"""The trt-anvil command. A subcommand imports PyTorch only once it runs, so --help works in a broken install."""

import argparse
import contextlib
import json
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence

from ..runtime.errors import AnvilError
from . import bench, build, cache, doctor, inspection, link
from .reply import FAILED, INTERRUPTED, Reply

COMMANDS = {"doctor": doctor, "build": build, "inspect": inspection, "bench": bench, "cache": cache, "link": link}
_EXIT_CODES = "Exit codes: 0 done, 1 failed, 2 wrong usage, 3 the engine cannot run here (inspect), 130 interrupted."


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    # ComfyUI and the exporters print as they work, and standard output is for the result alone.
    with contextlib.redirect_stdout(sys.stderr):
        reply = _reply_to(options)
    if options.json:
        print(json.dumps({"ok": not reply.status, **reply.data}, indent=2, default=str))
    elif reply.text:
        # A Windows pipe has a narrow encoding, and file names may be in any script.
        encoding = sys.stdout.encoding or "utf-8"
        print(reply.text.encode(encoding, "backslashreplace").decode(encoding))
    return reply.status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trt-anvil", description="TensorRT for ComfyUI.", epilog=_EXIT_CODES)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, epilog=_EXIT_CODES)
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result, or the error, as one JSON object")
    return parser


def _reply_to(options: argparse.Namespace) -> Reply:
    status = FAILED
    try:
        with _interrupted_by_sigterm():
            reply: Reply = COMMANDS[options.command].run(options)
        return reply
    except KeyboardInterrupt:
        status, message = INTERRUPTED, "Interrupted."
    except AnvilError as error:
        message = str(error)
    except ImportError as error:
        message = f"{error}. This is {sys.executable}: use ComfyUI's own Python, and try `trt-anvil doctor`."
    except OSError as error:
        message = f"{error}. Check the path, its permissions and the free disk space."
    except Exception as error:
        traceback.print_exc()
        message = f"{type(error).__name__}: {error}. Try `trt-anvil doctor`, and report this with its output."
    print(f"trt-anvil {options.command}: {message}", file=sys.stderr)
    return Reply({"error": message}, "", status)


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """So that `timeout` or a job scheduler leaves no partial file and no server behind."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
