"""The `convmagic` command. It imports each command's code late, so that a program starts at once."""

import argparse
import json
import os
import sys

import convmagic


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="convmagic", description="Fits JAX programs in memory, and explains failures."
    )
    parser.add_argument("--version", action="version", version=f"convmagic {convmagic.__version__}")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="run a program unmodified, fitted and watched",
        usage="convmagic run [options] (script.py | -m module | command) [its arguments]",
        allow_abbrev=False,
    )
    run.add_argument("--memory", metavar="SIZE", help="the most that one call may take, such as 12GiB")
    run.add_argument("--no-fit", action="store_true", help="stop and explain a call that would not fit")
    run.add_argument("--check", action="store_true", help="stop at the first large call, and give its plan")
    run.add_argument("--html", metavar="FILE", help="write a page with the card and the memory over the run")
    run.add_argument("--json", metavar="FILE", help="write the report as JSON")
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as for python -m")
    run.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    explain = commands.add_parser("explain", help="explain a log")
    explain.add_argument("file", metavar="FILE", help="the log or notebook, or - for standard input")
    check = commands.add_parser("check", help="check this machine's set-up; exits 1 on a problem")
    for command in (explain, check):
        formats = command.add_mutually_exclusive_group()
        formats.add_argument("--json", action="store_true", help="print the report as JSON")
        formats.add_argument("--report", action="store_true", help="print a bug report in Markdown")
    options, unknown = parser.parse_known_args()
    if unknown:
        hint = ". Python's own go after it, as in convmagic run python -u train.py" * (options.command == "run")
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    if options.command != "run":
        return _report(parser, options)
    if os.name == "nt":
        parser.exit(2, "convmagic run needs Linux, WSL or macOS. JAX has no GPU build for Windows itself.\n")
    from convmagic.programs import launching

    try:
        return launching.run(options)
    except launching.CannotRun as error:
        parser.exit(error.status, f"convmagic run: {error}\n")


def _report(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from convmagic.diagnosis import diagnose
    from convmagic.logs import files
    from convmagic.logs.reader import read_saved_log
    from convmagic.views.text import report_text

    try:
        if options.command == "check":
            report = convmagic.check()
        elif options.file == "-":
            report = diagnose(*read_saved_log(files.read_stream(sys.stdin.buffer, "standard input")))
        else:
            report = diagnose(*read_saved_log(files.read_file(options.file)))
    except files.LogError as error:
        parser.exit(2, f"convmagic: {error}\n")
    except KeyboardInterrupt:
        return 130

    if options.report:
        from convmagic.watching.bug_report import bug_report

        output = bug_report(report)
    else:
        output = json.dumps(report.to_dict(), indent=2) if options.json else report_text(report, for_shell=True)
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(output.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's flush at exit fails too
    return int(options.command == "check" and report.status != "ok")
