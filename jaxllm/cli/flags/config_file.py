"""Reads flags from the YAML file of --config."""

import json
import re
from argparse import Action, Namespace

import yaml

from jaxllm.cli.flags import yaml_values
from jaxllm.cli.parser import Parser, UsageError
from jaxllm.config.text import read_text
from jaxllm.types.errors import ConfigError


def read(path: str, parser: Parser) -> Namespace:
    """Parse each key as a flag of `parser`. Errors quote no line: one may hold an API key."""
    args, lines = Namespace(), dict[str, int]()
    for key, node in _entries(path):
        line = key.start_mark.line + 1
        try:
            if key.value == "config":  # which would pass for an abbreviation
                raise UsageError("a config file cannot name another.")
            flag, action = parser.flag_named(key.value)
            if (first := lines.setdefault(flag, line)) != line:
                raise UsageError(f"{flag} is on line {first} too. Keep one.")
            parser.parse_args(_words(flag, action, node), args)
        except UsageError as error:
            raise ConfigError(f"{path}, line {line}: {error}") from None
        except (yaml.YAMLError, ValueError, TypeError, KeyError, RecursionError):
            raise ConfigError(
                f"{path}, line {line}: the value is not plain data. If it is text, quote it."
            ) from None
    return args


def _entries(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    text = read_text(path)
    try:
        root = yaml.compose(text, yaml_values.Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML{_explain(error, text)}.") from None
    if not isinstance(root, yaml.MappingNode) or not all(
        isinstance(key, yaml.ScalarNode) for key, _ in root.value
    ):
        raise ConfigError(f"{path} must have a flag on each line, such as `max-model-len: 8192`.")
    return list(root.value)


def _explain(error: Exception, text: str) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem and error.problem_mark:
        problem = re.sub(r""" ['"][^<\\].+['"]""", "", error.problem)  # it may quote a value
        hint = " (YAML takes only plain spaces)" * bool(re.search(r"[\t\xa0]", text))
        return f", on line {error.problem_mark.line + 1}: {problem}{hint}"
    return ""


def _words(flag: str, action: Action, node: yaml.Node) -> list[str]:
    is_list = isinstance(node, yaml.SequenceNode)
    items = [item for item in (node.value if is_list else [node]) if not yaml_values.is_null(item)]
    if action.dest == "api_key" and not items:  # a lost key must not open the server
        raise UsageError(f"{flag} is empty. Give a key or, for a server with none, drop the line.")
    if yaml_values.is_null(node):
        return []
    if action.nargs == 0:
        return _switch(flag, action, node)
    if "." in flag and not flag.endswith("+"):
        return [f"{flag}={json.dumps(yaml_values.data(node))}"]
    if action.nargs == "+" or flag.endswith("+"):
        return [f"{flag}={_text(item)}" for item in items]
    if is_list and action.metavar == "TEXT":
        raise UsageError(f"{flag} takes one value, not a list.")
    return [f"{flag}={_text(node)}"]


def _switch(flag: str, action: Action, node: yaml.Node) -> list[str]:
    value = yaml.SafeLoader.bool_values.get(_text(node).lower())
    if value is None:
        raise UsageError(f"{flag} must be true or false.")
    if value:
        return [flag]
    opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
    return [opposite] if opposite in action.option_strings else []


def _text(node: yaml.Node) -> str:
    """Return a node as a flag's value: a scalar as it was typed, and anything else as JSON."""
    if isinstance(node, yaml.ScalarNode):
        return yaml_values.as_typed(node)
    return json.dumps(yaml_values.data(node))
