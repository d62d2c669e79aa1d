"""The `convmagic` command."""

import argparse
import json
import os
import sys

import convmagic
from convmagic.logs import files
from convmagic.views.text import report_text
from convmagic.watching.saved_logs import explain_pieces


def main() -> int:
    parser = argparse.ArgumentParser(prog="convmagic", description="Explains and foresees GPU convolution failures.")
    parser.add_argument("--version", action="version", version=f"convmagic {convmagic.__version__}")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    explain = commands.add_parser("explain", help="explain a log")
    explain.add_argument("file", metavar="FILE", help="the log or notebook, or - for standard input")
    check = commands.add_parser("check", help="check this machine's set-up for JAX; exits 1 on a problem")
    for command in (explain, check):
        formats = command.add_mutually_exclusive_group()
        formats.add_argument("--json", action="store_true", help="print the report as JSON")
        formats.add_argument("--report", action="store_true", help="print a bug report in Markdown")
    options = parser.parse_args()
    try:
        if options.command == "check":
            report = convmagic.check()
        elif options.file == "-":
            report = explain_pieces(files.read_stream(sys.stdin.buffer, "standard input"))
        else:
            report = explain_pieces(files.read_file(options.file))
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
