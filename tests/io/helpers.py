"""Helpers that format and parse the options in error messages, as the command line does."""

import shlex

from nrsim import cli


def format_cli_message(error):
    """Return the message of `error` as the command line prints it."""
    return error.format_message(cli.format_flag)


def parse_read_options(*entries):
    """Parse `entries` as the values of `--read`."""
    return cli.parse_key_value_options(entries)


def parse_suggested_option(error):
    """Return the first `--read` option in the message of `error`, after shell unquoting."""
    lexer = shlex.shlex(format_cli_message(error).partition("--read ")[2], posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    return parse_read_options(lexer.get_token())
