"""MkDocs hooks. The arguments on the commands page are generated from the parser."""

import argparse
import re

from manifoldnn.cli.parser import build_parser

MARKER = re.compile(r"<!-- arguments: (\w+)(?:, ([\w ]+))? -->")
SHARED_GROUPS = ("settings", "reading the data", "common options")


def get_commands():
    actions = build_parser()._actions
    return next(action.choices for action in actions if action.dest == "command")


def format_row(action):
    choices = "|".join(action.choices) if action.choices else None
    value = None if action.nargs == 0 else action.metavar or choices or action.dest.upper()
    syntax = " ".join(filter(None, [", ".join(action.option_strings), value]))
    # In a table cell, Markdown shows a backslash inside backticks, so `<code>` is used instead.
    syntax = syntax.replace("|", "&#124;")
    description = re.sub(r"([|$*_<])", lambda match: f"&#{ord(match[1])};", action.help % {})
    is_required = action.required and action.option_strings
    return f"| <code>{syntax}</code> | {description}{' Required.' if is_required else ''} |"


def format_arguments(command_name, group_title=None):
    """Returns the table of one option group, or by default of the command's own arguments."""
    actions = [
        action
        for group in get_commands()[command_name]._action_groups
        if (group.title == group_title if group_title else group.title not in SHARED_GROUPS)
        for action in group._group_actions
        if not isinstance(action, argparse._HelpAction)
    ]
    return "\n".join(["| Argument | Description |", "|---|---|", *map(format_row, actions)])


def on_page_markdown(markdown, **_):
    """Replaces `<!-- arguments: COMMAND -->` and `<!-- arguments: COMMAND, GROUP -->`."""
    return MARKER.sub(lambda match: format_arguments(*match.groups()), markdown)
