"""Renders a chat template in jinja's sandbox, with the settings and helpers of transformers'.

One thing differs: the same conversation always gives the same text, or the cache and a resumed run
would depend on the day. So the date is fixed, and jinja's two sources of chance are removed.
"""

import json
import traceback
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from titanlite.errors import ConfigError

TRAINING_DATE = datetime(2024, 7, 26)  # Llama 3's templates print this one if they have no clock
_DICT_ATTRIBUTES = frozenset(dir(dict))


class Unusable(Exception):
    """A conversation cannot be trained on. The message says why, and what to do."""


class Template:
    """A compiled chat template. `what` names it in messages."""

    def __init__(self, text: str, what: str, special_tokens: dict[str, str]) -> None:
        self.what = what
        try:
            tree = _SANDBOX.parse(text)
            self.variables = meta.find_undeclared_variables(tree)
            self._compiled = _SANDBOX.from_string(tree)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = f" in line {error.lineno}" if isinstance(error, jinja2.TemplateError) else ""
            raise ConfigError(
                f"{what} is not valid Jinja{line}: {str(error).rstrip('.')}. Correct it."
            ) from None
        self._defaults = {
            **_SANDBOX.globals,
            **special_tokens,
            **dict.fromkeys(["tools", "documents"]),
            "add_generation_prompt": False,
            "strftime_now": TRAINING_DATE.strftime,
        }

    def render(self, variables: dict[str, Any]) -> str:
        """Return the text for `messages` and any other variables."""
        try:
            # Template.render would copy the globals once more, which costs as much as a short chat.
            context = self._compiled.new_context(self._defaults | variables, shared=True)
            return "".join(self._compiled.root_render_func(context))
        except _Raised as error:
            raise Unusable(f"The chat template refuses it: {str(error).rstrip('.')}.") from None
        except SecurityError as error:
            raise ConfigError(
                f"{self.what} does what jinja's sandbox forbids{self._line(error)}: "
                f"{str(error).rstrip('.')}. Remove that, or use another template."
            ) from None
        except Exception as error:  # a template can raise anything
            raise Unusable(
                f"The chat template fails on it{self._line(error)}: "
                f"{str(error).rstrip('.') or type(error).__name__}. Correct one or the other."
            ) from None

    def _line(self, error: Exception) -> str:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == "<template>"]
        return f" in line {self._compiled.get_corresponding_lineno(lines[-1])}" if lines else ""


class _Raised(Exception):
    """The template called raise_exception."""


def _raise_exception(message: str) -> NoReturn:
    raise _Raised(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replace jinja's own filter, which escapes HTML and sorts the keys."""
    layout: dict[str, Any] = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


class _Namespace(Namespace):
    """Holds no private names, through which a template could give it methods that Python calls."""

    def __init__(self, /, *args: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        super().__setitem__(name, value)


class _Dict:
    """Stands in for the class, which would offer dict.update to change any argument with."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **values: Any) -> dict[Any, Any]:
        return dict(*args, **values)


class _GenerationTag(Extension):
    """Accepts {% generation %} blocks, and renders what they hold."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        extensions: list[Any] = [_GenerationTag, "jinja2.ext.loopcontrols"]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self._verdicts: dict[tuple[type, str], bool] = {}
        del self.filters["random"], self.globals["lipsum"]
        self.filters["tojson"] = _to_json
        self.globals |= {
            "raise_exception": _raise_exception,
            "namespace": _Namespace,
            "dict": _Dict(),
        }

    def getattr(self, obj: Any, attribute: str) -> Any:
        # jinja finds `message.role` only after catching an AttributeError, which is slow.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # jinja's verdict depends only on the type and the name, and takes a dozen type checks.
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        # jinja would print nothing in its place, and go on.
        raise SecurityError(f"it reads the attribute {attribute!r} of a {type(obj).__name__}")


_SANDBOX = _Sandbox()
