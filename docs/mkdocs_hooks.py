"""What the site needs beyond mkdocs.yml.

Pages link to files as they lie in the repository, so that the links also work without the site.
`on_files` makes a page of each linked file that is outside docs/, such as the README or an example.
"""

import os
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File, InclusionLevel

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
# Code is matched first, so that what looks like a link inside it is left alone.
CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|\]\((?!\w+:)(?P<path>[^)#]+)", re.DOTALL)


def place_in_site(path):
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS)
    place = "repository" / path.relative_to(ROOT)
    return place if path.suffix == ".md" else place.with_name(f"{path.name}.md")


def as_page(path):
    """Returns the file's Markdown, with its links redirected, and the files that it links to."""
    text, targets = path.read_text(encoding="utf-8"), []
    if path.suffix != ".md":
        name = path.relative_to(ROOT).as_posix()
        return f"# `{name}`\n\n````{path.suffix[1:]}\n{text}````\n", targets

    def redirect(match):
        if not match["path"]:
            return match[0]
        targets.append((path.parent / match["path"]).resolve())
        link = os.path.relpath(place_in_site(targets[-1]), place_in_site(path).parent)
        return f"]({Path(link).as_posix()}"

    return CODE_OR_LINK.sub(redirect, text), targets


def on_files(files, config):
    paths = [DOCS / file.src_uri for file in files.documentation_pages()]
    for path in paths:  # grows as links are found
        text, targets = as_page(path)
        uri = place_in_site(path).as_posix()
        if path.is_relative_to(DOCS):
            files.get_file_from_path(uri).content_string = text
        else:
            files.append(
                File.generated(config, uri, content=text, inclusion=InclusionLevel.NOT_IN_NAV)
            )
        for target in targets:
            if target.is_file() and not target.is_relative_to(DOCS) and target not in paths:
                paths.append(target)


class Docstrings(griffe.Extension):
    """Prepares the package's docstrings for the API reference."""

    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            # Griffe shows `>>>` as code only under the plural heading.
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
        elif obj.is_special or (obj.is_attribute and obj.parent.is_class):
            obj.public = False  # without a docstring, such a member is not meant for users
