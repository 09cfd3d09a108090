import re
from itertools import pairwise
from urllib.parse import unquote, urlsplit

from tests.docs.pages import PAGES, ROOT, every_page, tokens


def links(page):
    """The file and the anchor of each relative link and image."""
    for token in tokens(page):
        for child in token.children or ():
            url = urlsplit(child.attrs.get("href") or child.attrs.get("src") or "none:")
            if not url.scheme:
                yield (page.parent / unquote(url.path or page.name)).resolve(), url.fragment


def anchors(page):
    """As GitHub makes them."""
    titles = [text.content for tag, text in pairwise(tokens(page)) if tag.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@every_page
def test_links_resolve(page):
    for file, anchor in links(page):
        assert file.is_relative_to(ROOT.resolve())
        assert file.exists()
        assert not anchor or anchor in anchors(file), file


def test_the_readme_links_to_every_page():
    readme, *others = (page.resolve() for page in PAGES)
    assert set(others) <= {file for file, _ in links(readme)}
