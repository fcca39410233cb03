"""A real server process on loopback, and clients for it."""

import contextlib
import json
import re
import signal
import threading
import time

import httpx
import openai

from tests.support import commands


class Server:
    def __init__(self, *arguments, **options):
        self.arguments, self._options, self.port, self.log = arguments, options, 0, []
        self.http = httpx.Client(timeout=600, trust_env=False, headers={"Connection": "close"})
        self.start()

    def start(self):
        """Again on the same port, after a kill."""
        words = list(map(str, ["serve", "--port", self.port, *self.arguments]))
        is_forked = commands.parent and not self._options
        self.process = (
            commands.parent().start(words) if is_forked else commands.start(*words, **self._options)
        )
        for line in self.process.stderr:
            self.log.append(line)
            if found := re.match(r"serving .* at (http://\S+:(\d+))", line):
                self.url = self.http.base_url = found[1]
                self.port = int(found[2])
                self._reader = threading.Thread(
                    target=self.log.extend, args=(self.process.stderr,), daemon=True
                )
                return self._reader.start()
        raise AssertionError("".join(self.log))

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        status = self.process.wait(60)
        self._reader.join()
        for pipe in (self.process.stdin, self.process.stdout, self.process.stderr):
            pipe.close()
        return status

    def restart(self):
        self.stop()
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.stop()
        self.http.close()
        assert kind or "Traceback" not in "".join(self.log), "".join(self.log)

    def client(self, key="unused"):
        plain = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=plain)

    def anthropic(self, key="unused"):
        import anthropic  # It is slow to import, and few tests need it.

        plain = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, http_client=plain)

    def call(self, method, path, body=None, *, key=None, status=200, headers=None):
        response = self.http.request(method, path, json=body, headers=bearer(key) | (headers or {}))
        assert response.status_code == status, response.text
        return response.json() if response.content else None

    def chat(self, messages, *, key=None, status=200, headers=None, **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        body = {"messages": messages, "temperature": 0, "max_tokens": 6} | fields
        return self.call("POST", "/v1/chat/completions", body, key=key, status=status, headers=headers)

    def say(self, session, content, *, key=None, status=200, **fields):
        body = {"content": content, "temperature": 0, "max_tokens": 6} | fields
        return self.call("POST", f"/v1/sessions/{session}/messages", body, key=key, status=status)

    @contextlib.contextmanager
    def stream(self, path, *, key=None, **fields):
        """The chunks as they come; comments and [DONE] are their text. Leaving the block hangs up."""
        body = {"stream": True, "return_progress": True, "temperature": 0} | fields
        with self.http.stream("POST", path, json=body, headers=bearer(key)) as response:
            assert response.status_code == 200, response.read()
            lines = filter(None, response.iter_lines())
            yield (json.loads(line[6:]) if line.startswith("data: {") else line for line in lines)

    def wait_until(self, condition):
        wait_until(lambda: condition(self.http.get("/health").json()))

    def wait_until_idle(self):
        self.wait_until(lambda health: health["queue"] == 0)


def wait_until(condition):
    """The deadline only keeps a failing test from hanging."""
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("it never happened")


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def text_of(answer):
    return answer["choices"][0]["message"]["content"]


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def piece_of(chunk):
    choice = chunk["choices"][0] if isinstance(chunk, dict) and chunk.get("choices") else {}
    return choice.get("text") or choice.get("delta", {}).get("content") or ""


def first_progress(chunks):
    """Wait until some of the prompt has been computed."""
    reports = (chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk)
    return next(report for report in reports if report["processed"] > report["cache"])
