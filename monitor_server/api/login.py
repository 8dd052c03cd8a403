"""This page asks for the token. It stands alone, since every other file needs the token."""

import base64
import hashlib
from html import escape

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
form { display: grid; gap: 12px; max-width: 24rem; margin: 20vh auto; padding: 0 16px }
h1, p { margin: 0 } h1 { font-size: 18px } input, button { font: inherit; padding: 6px 10px }
"""
# The view is in the address's fragment, which the browser carries through the redirects.
_SCRIPT = """
document.forms[0].action += location.hash
"""
STYLE_HASH, SCRIPT_HASH = (
    f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
    for text in (_STYLE, _SCRIPT)
)


def to_root(path: str) -> str:
    """The server's root, relative to ``path``, so that it holds under any proxy's sub-path."""
    return "../" * (path.count("/") - 1) or "./"


def page(path: str, wrong: bool, target: str | None = None) -> str:
    verdict = '<p role="alert"><strong>That is not this server\'s token.</strong></p>' * wrong
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>jax-monitor</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><style>{_STYLE}</style>
<form method="post" action="{to_root(path)}">
<h1>jax-monitor</h1>{verdict}
<label for="token">Enter the token that the server printed when it started, or the one that you
gave it.</label>
<input id="token" name="token" type="password" autocomplete="current-password" required autofocus>
<input name="next" type="hidden" value="{escape(target or path)}">
<button>Open</button>
<small>If this form comes back inside a notebook, your browser keeps no cookie there. Use the link
above the frame.</small>
</form><script type="module">{_SCRIPT}</script></html>"""
