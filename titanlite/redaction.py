"""Removes the credentials from URLs, so that a text can go into a log, an error or a checkpoint."""

import re

# A password may hold an unescaped "@", so the user's part runs to the last one before the path.
_USER = re.compile(r"(?P<scheme>[A-Za-z0-9]{1,20})://(?P<user>[^/\s]+)@")
# A signed web address carries its secret in the query. In other URLs, "?" is a glob.
_QUERY = re.compile(r"""(https?://[^\s?"']+)\?[^\s"']*[^\s"'.,:;)]""", re.IGNORECASE)


def redact(text: str) -> str:
    """Return the text with `***` for each URL's password or token, and for a web URL's query."""

    def hide(match: re.Match[str]) -> str:
        # Outside HTTP, a name without a password is no secret: abfs://container@account/path.
        secret = ":" in match["user"] or match["scheme"].lower().startswith("http")
        return f"{match['scheme']}://***@" if secret else match[0]

    return _QUERY.sub(r"\1?***", _USER.sub(hide, text))
