"""Holds the stand-in's exchanges to GitHub's OpenAPI description, which `npm install --prefix tests` provides.

A request must fit its schema whole. A reply may leave fields out, but each one it has must be GitHub's, of the
right type: so the bot cannot come to rely on a field that exists only here.
"""

import functools
import json
import re
from pathlib import Path

import jsonschema

DESCRIPTION = Path(__file__).parents[1] / "node_modules/@octokit/openapi/generated/api.github.com.json"


@functools.cache
def _description():
    return json.loads(DESCRIPTION.read_text())


def _resolved(node):
    while "$ref" in node:
        node = functools.reduce(dict.get, node["$ref"].split("/")[1:], _description())
    return node


def _as_json_schema(node, *, partial):
    node = _resolved(node)
    convert = functools.partial(_as_json_schema, partial=partial)
    kept = ("type", "enum", "maxLength", "maxItems", "minimum", "maximum", *(() if partial else ("required",)))
    schema = {key: node[key] for key in kept if key in node}
    if "properties" in node:
        schema["properties"] = {name: convert(inner) for name, inner in node["properties"].items()}
        schema["additionalProperties"] = bool(node.get("additionalProperties"))
    if "items" in node:
        schema["items"] = convert(node["items"])
    if choices := node.get("anyOf") or node.get("oneOf"):
        schema["anyOf"] = [convert(choice) for choice in choices]
    return {"anyOf": [{"type": "null"}, schema]} if node.get("nullable") else schema


@functools.cache
def _templates():
    """Literal segments first. A ref, or a pair of them, may hold slashes."""
    paths = sorted(_description()["paths"], key=lambda path: (path.count("{"), -len(path)))
    return [(re.compile(re.sub(r"{\w+}", "[^/]+", re.sub(r"{(ref|basehead)}$", ".+", path))), path) for path in paths]


@functools.cache
def _validator(template, verb, status):
    """For the request's body where `status` is None."""
    operation = _description()["paths"][template][verb]
    part = operation.get("requestBody", {}) if status is None else operation["responses"][str(status)]
    schema = _resolved(part).get("content", {}).get("application/json", {}).get("schema", {"type": "null"})
    return jsonschema.Draft7Validator(_as_json_schema(schema, partial=status is not None))


def violations(exchange):
    verb, paths = exchange.verb.lower(), _description()["paths"]
    fitting = [path for pattern, path in _templates() if pattern.fullmatch(exchange.path) and verb in paths[path]]
    if not fitting:
        return [f"GitHub has no {exchange.verb} {exchange.path}"]
    template = max(fitting, key=lambda path: len(re.sub(r"{\w+}", "", path)))
    operation = paths[template][verb]
    parameters = {_resolved(parameter)["name"] for parameter in operation.get("parameters", [])}
    problems = [f"no parameter {name}" for name in exchange.query if name not in parameters]
    if exchange.body is not None:
        problems += [error.message for error in _validator(template, verb, None).iter_errors(exchange.body)]
    if exchange.status < 400 and str(exchange.status) not in operation["responses"]:
        problems.append(f"no status {exchange.status}")
    elif exchange.status < 400:
        problems += [error.message for error in _validator(template, verb, exchange.status).iter_errors(exchange.reply)]
    return [f"{exchange.verb} {template}: {problem[:300]}" for problem in problems]
