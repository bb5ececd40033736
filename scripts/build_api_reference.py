"""Write docs/api.md from the signatures and numpydoc docstrings of the public interface."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

import dist_logreg
from dist_logreg import metrics, plots
from dist_logreg.comparison.results import Comparison
from dist_logreg.evaluation.results import Evaluation

OUTPUT_PATH = Path(__file__).resolve().parent.parent / "docs" / "api.md"
MAX_SIGNATURE_PARAMETERS = 8  # a longer list is left to the Parameters section
INTRODUCTION = """\
# API reference

Use this page to look up a parameter or a method. It is generated from the docstrings by
`scripts/build_api_reference.py`, so `help` shows the same text:

```python
import dist_logreg

help(dist_logreg.load)
```"""


def build_reference() -> str:
    names = "train", "load", "Model", "LogisticRegression", "LogisticRegressionCV", "local_cluster"
    objects = {name: getattr(dist_logreg, name) for name in (*names, *dist_logreg.__all__)}
    objects |= {"Comparison": Comparison, "Evaluation": Evaluation}
    links = (f"[`{name}`](#{name.lower()})" for name in (*objects, "metrics", "plots"))
    paragraphs = [INTRODUCTION, f"Contents: {', '.join(links)}."]
    for name, value in objects.items():
        paragraphs += format_object(name, value, level=2)
    for module in metrics, plots:
        module_name = module.__name__.removeprefix("dist_logreg.")
        paragraphs += [f"## `{module_name}`", *format_docstring(module)]
        for name in module.__all__:
            qualified_name, value = f"{module_name}.{name}", getattr(module, name)
            if value is objects.get(name):
                paragraphs += [f"### `{qualified_name}`", f"See [`{name}`](#{name.lower()})."]
            else:
                paragraphs += format_object(qualified_name, value, level=3)
    return "\n\n".join(paragraphs) + "\n"


def format_object(name: str, value: Any, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if inspect.isfunction(value) or hasattr(value, "fit"):
        yield f"    {name}{format_signature(value)}"
    yield from format_docstring(value)
    if inspect.isclass(value):
        for method_name, method in inspect.getmembers(value, is_documented_method):
            if value is dist_logreg.LogisticRegressionCV and method is getattr(
                dist_logreg.LogisticRegression, method_name, None
            ):
                continue  # shared with the class above
            yield from format_object(f"{name}.{method_name}", method, level + 1)


def is_documented_method(value: Any) -> bool:
    """Select this package's public methods. scikit-learn documents the inherited ones."""
    is_public = inspect.isfunction(value) and not value.__name__.startswith("_")
    return is_public and value.__module__.startswith("dist_logreg") and bool(value.__doc__)


def format_signature(function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    if len(parameters) <= MAX_SIGNATURE_PARAMETERS:
        return str(inspect.Signature(parameters))
    positional = (str(item) for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD)
    return f"({', '.join([*positional, '*', '...'])})"


def format_docstring(value: Any) -> Iterator[str]:
    # For a type that starts with "{", griffe drops the text after "}" and reports the first choice
    # as the default. The prefix makes it parse the line as any other type.
    docstring = re.sub(r"^(\w+ : )\{", r"\1one of {", inspect.getdoc(value) or "", flags=re.M)
    for section in griffe.Docstring(docstring).parse("numpy", warnings=False):
        if isinstance(section, griffe.DocstringSectionText):
            yield escape_html_tags(section.value)
        elif isinstance(section, griffe.DocstringSectionAdmonition):
            yield f"**{section.title}**\n\n{section.value.description}"
        elif isinstance(section, griffe.DocstringSectionExamples):
            yield "**Examples**"
            yield "\n".join(f"```pycon\n{text}\n```" for _, text in section.value)
        else:
            yield f"**{section.kind.value.capitalize()}**"
            yield "\n".join(map(format_entry, section.value))


def format_entry(entry: Any) -> str:
    name, default = getattr(entry, "name", ""), getattr(entry, "default", None)
    annotation = str(entry.annotation or "")
    if not name and " : " in annotation:  # griffe does not split "fpr, tpr : ndarray"
        name, annotation = annotation.split(" : ", 1)
    details = [f"`{annotation}`"] * bool(annotation)
    details += [f"default `{default}`"] * bool(default)
    label = f"**`{name}`** " * bool(name) + ", ".join(details)
    # The description may end with a list, which is nested under the entry.
    summary, *items = re.split(r"^- ", textwrap.dedent(entry.description), flags=re.M)
    lines = [f"- {label.strip()}: {' '.join(summary.split())}".removesuffix(": ")]
    lines += (f"  - {' '.join(item.split())}" for item in items)
    return escape_html_tags("\n".join(lines))


def escape_html_tags(text: str) -> str:
    """Escape placeholders such as <class> outside code spans, which Markdown would hide as HTML."""
    return re.sub(r"(`+).*?\1|<(?=\w+>)", lambda match: match[0] if match[1] else r"\<", text)


if __name__ == "__main__":
    OUTPUT_PATH.write_text(build_reference(), "utf-8")
