"""A server's address and its key: where each may go, and how both are kept out of messages."""

import base64
import logging
import os
import re
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cached_property
from urllib.parse import unquote, urlunsplit

import httpx

from video_opd.config.urls import HIDDEN, host_of, public_url, secrets_in, split_url
from video_opd.utils.errors import UserError

_VLLM_KEY_VARIABLE = "VLLM_API_KEY"  # which the server reads too
_CHAT_KEY_VARIABLE = "TEACHER_API_KEY"
_KEY_IN_URL = "https://KEY@host/v1"

# vLLM answers this on its route /version, for which it asks no key.
_VLLM_VERSION = re.compile(r'\s*\{\s*"version"\s*:\s*"(\d+\.\d+|dev)[^"]*"\s*\}\s*')
# A shorter secret, such as the "a" of /a/v1, is hidden only where it is a word by itself.
_MIN_EMBEDDED_CHARACTERS = 8

# httpx logs each request's whole URL, which would put its token into a host program's log.
_is_sending = ContextVar("is_sending", default=False)
logging.getLogger("httpx").addFilter(lambda record: not _is_sending.get())


class Connection:
    """Sends requests to one address, with the key that belongs to its kind of server.

    Redirects are not followed, so neither a key nor any footage goes to another address.
    """

    def __init__(self, url: str, timeout: float, *, chat: bool) -> None:
        if HIDDEN in url:
            raise UserError(
                f"{public_url(url)} is a URL as it is stored, without the parts that may be "
                "secret. Give the whole URL again."
            )
        parts = split_url(url)
        self._is_chat = chat
        self._client = httpx.Client(timeout=timeout, follow_redirects=False)

        # Providers show the URL of the chat route itself, and not all of vLLM's lie under /v1.
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        origin = f"{parts.scheme}://{host_of(parts)}"
        self._root = origin + path.removesuffix("/v1")
        self._base = origin + path if chat else self._root
        self._query = f"?{parts.query}" if parts.query else ""

        self.public_url = public_url(self._base + self._query)
        self.url_without_user = urlunsplit(parts._replace(netloc=host_of(parts)))

        self._vllm_key = _key_in(_VLLM_KEY_VARIABLE)
        self._chat_key = _key_in(_CHAT_KEY_VARIABLE)
        self._own_authorization = _authorization_of(parts.username, parts.password)

        _, _, own_credentials = self._own_authorization.partition(" ")
        self._secrets = secrets_in(url) | {self._vllm_key, self._chat_key, own_credentials}

    def send(self, route: str, body: bytes | None) -> httpx.Response:
        """Post a JSON body to a route, or get the route if there is no body."""
        headers = {b"Content-Type": b"application/json"}
        authorization = self._authorization()
        if authorization:
            headers[b"Authorization"] = authorization.encode()
        return self._request(self._base + route, body, headers)

    def without_secrets(self, text: str) -> str:
        """Return a server's text with the keys and the URL's tokens hidden."""
        # The longest come first, since one secret may hold another.
        for secret in sorted(self._secrets - {""}, key=len, reverse=True):
            pattern = re.escape(secret)
            if len(secret) < _MIN_EMBEDDED_CHARACTERS:
                pattern = rf"(?<!\w){pattern}(?!\w)"
            text = re.sub(pattern, HIDDEN, text)
        return text

    @property
    def key_advice(self) -> str:
        """What to do if the server asks for a key, or does not accept the one that it got."""
        if self._own_authorization:
            return "Check the key in its URL."
        if self._is_vllm:
            return f"Put its API key in the variable {_VLLM_KEY_VARIABLE}."
        if self._is_chat:
            return f"Put its API key in the variable {_CHAT_KEY_VARIABLE}."
        return (
            f"It does not answer /version as vLLM does, so it is never sent {_VLLM_KEY_VARIABLE}. "
            f"If it is a chat API, give --teacher-model and set {_CHAT_KEY_VARIABLE}. "
            f"If it is vLLM behind a gateway, put the key in its URL, as in {_KEY_IN_URL}."
        )

    def _authorization(self) -> str:
        """Return the Authorization header, which is empty if no key is meant for this server."""
        if self._own_authorization:
            return self._own_authorization

        # The flags alone cannot decide, since --teacher-model is easily forgotten or left in.
        key = ""
        if self._is_vllm:
            key = self._vllm_key
        elif self._is_chat:
            key = self._chat_key
        return f"Bearer {key}" if key else ""

    @cached_property
    def _is_vllm(self) -> bool:
        """Whether the server shows itself to be vLLM, when it is asked without a key."""
        try:
            response = self._request(self._root + "/version", None, {})
        except httpx.RemoteProtocolError:  # some proxies hang up on a route that they do not know
            return False
        return bool(_VLLM_VERSION.fullmatch(response.text))

    def _request(self, url: str, body: bytes | None, headers: dict[bytes, bytes]) -> httpx.Response:
        method = "GET" if body is None else "POST"
        token = _is_sending.set(True)
        try:
            return self._client.request(method, url + self._query, content=body, headers=headers)
        finally:
            _is_sending.reset(token)


def refuse_shared_chat_key(urls: Sequence[str]) -> None:
    """Raise if the one key for chat APIs would go to several hosts."""
    hosts = set()
    for url in urls:
        parts = split_url(url)
        if not (parts.username or parts.password):
            hosts.add(host_of(parts))

    if len(hosts) > 1 and _key_in(_CHAT_KEY_VARIABLE):
        raise UserError(
            f"{_CHAT_KEY_VARIABLE} would go to each of {', '.join(sorted(hosts))}. "
            f"Unset it, and put each key in its own URL, as in {_KEY_IN_URL}."
        )


def _key_in(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _authorization_of(user: str | None, password: str | None) -> str:
    """Return the Authorization header for a URL's user part, which is empty if it has none."""
    if password:
        credentials = f"{unquote(user or '')}:{unquote(password)}"
        encoded = base64.b64encode(credentials.encode()).decode()
        return f"Basic {encoded}"
    if user:
        return f"Bearer {unquote(user)}"
    return ""
