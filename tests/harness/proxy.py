"""A proxy in front of the real API server, which passes everything on until a test says otherwise.

    sidecar = start_sidecar(driver, kubeconfig=proxy.kubeconfig)
    held = proxy.hold("create", "persistentvolumes", after=True)    # Stored, but the sidecar is not told.
    held.wait()
    held.release()                                                  # Or held.drop(): the connection just closes.
    proxy.refuse("update", "leases", 429, times=3, retry_after=0)
    proxy.drop("get", "secrets")                                    # Until the rule is lifted: rule.lift().
    proxy.silence("persistentvolumeclaims")                         # Open watches hear no more, and stay open.
    proxy.expire("persistentvolumeclaims")                          # Open watches end with 410.

A rule takes `when=lambda call: …` to look at the call's name, body or token. The oldest rule that matches acts.
"""

import http.client
import json
import socket
import ssl
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from provisioner.devcluster.waiting import eventually
from tests.harness.permissions import USER

_VERBS = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_OWN_HEADERS = {"connection", "content-length", "transfer-encoding", "date", "server"}


@dataclass
class Call:
    verb: str
    resource: str
    name: str
    body: str
    token: str
    status: int = 0  # As the API server or a rule answered it.


def _call_of(method, target, body, authorization):
    url = urlsplit(target)
    parts = url.path.strip("/").split("/")
    parts = parts[2:] if parts[0] == "api" else parts[3:]
    resource, name, *_ = [*(parts[2:] if len(parts) > 2 and parts[0] == "namespaces" else parts), "", ""]
    verb = _VERBS.get(method) or ("watch" if "watch" in parse_qs(url.query) else "get" if name else "list")
    return Call(verb, resource, name, body.decode(errors="replace"), authorization.removeprefix("Bearer "))


def _failure(status):
    return {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": status, "message": "said the proxy"}


class Rule:
    """With `after`, the API server acts on the call first. A verb or resource of None stands for any."""

    def __init__(self, verb, resource, *, when=lambda _: True, times=None, after=False):
        self._verbs, self._resource, self._when, self._times = verb and verb.split(), resource, when, times
        self.after, self.reached = after, []
        self.status, self.retry_after, self.dropped = 0, None, False
        self.decided = threading.Event()
        self._lifted = False

    def takes(self, call):
        if self._lifted or self._times == 0 or self._resource not in (None, call.resource):
            return False
        if (self._verbs and call.verb not in self._verbs) or not self._when(call):
            return False
        self._times = self._times and self._times - 1
        return True

    def wait(self, count=1):
        """The calls that it has stopped, once there are this many."""
        eventually(lambda: len(self.reached) >= count, what=f"{count} call(s) to {self._verbs} {self._resource}")
        return list(self.reached)

    def lift(self):
        """It takes no more calls, and lets go of those that it holds."""
        self._lifted = True
        self.decided.set()

    release = lift

    def drop(self):
        self.dropped = True
        self.lift()


class Proxy:
    def __init__(self, cluster):
        self.calls = []
        self._cluster, self._rules, self._watches, self._lock = cluster, [], [], threading.Lock()
        self._trust = ssl.create_default_context(cafile=cluster.authority.certificate)
        self._server = _Server(("127.0.0.1", 0), _Connection)
        self._server.proxy, self._server.tls = self, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._server.tls.load_cert_chain(*cluster.authority.server())
        self.url = f"https://127.0.0.1:{self._server.server_port}"
        self.kubeconfig = cluster.kubeconfig(USER, server=self.url)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for rule in self._rules:
            rule.drop()
        for watch in list(self._watches):
            watch.end()

    def hold(self, verb, resource, **options):
        """`verb` may be several, with spaces between."""
        return self._add(Rule(verb, resource, **options))

    def drop(self, verb, resource, **options):
        rule = Rule(verb, resource, **options)
        rule.dropped = True
        rule.decided.set()
        return self._add(rule)

    def refuse(self, verb, resource, status, retry_after=None, **options):
        rule = Rule(verb, resource, **options)
        rule.status, rule.retry_after = status, retry_after
        rule.decided.set()
        return self._add(rule)

    def silence(self, resource):
        for watch in self.watches(resource):
            watch.silent = True

    def expire(self, resource):
        for watch in self.watches(resource):
            watch.expired = True
            watch.end()

    def watches(self, resource):
        """The open watches of this resource, once there is one."""
        return eventually(
            lambda: [w for w in list(self._watches) if w.resource == resource], what=f"a {resource} watch"
        )

    def seen(self, verb, resource):
        return [call for call in list(self.calls) if call.verb in verb.split() and call.resource == resource]

    def _add(self, rule):
        self._rules.append(rule)
        return rule

    def _rule_for(self, call):
        with self._lock:
            self.calls.append(call)
            return next((rule for rule in self._rules if rule.takes(call)), None)


@dataclass(eq=False)
class _Watch:
    resource: str
    upstream: socket.socket
    silent: bool = False
    expired: bool = False

    def end(self):
        # The plain socket's method, which leaves alone the TLS state that another thread is reading with.
        with suppress(OSError):
            socket.socket.shutdown(self.upstream, socket.SHUT_RDWR)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def finish_request(self, request, address):
        with suppress(OSError, http.client.HTTPException), self.tls.wrap_socket(request, server_side=True) as secured:
            super().finish_request(secured, address)


class _Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self._proxy = self.server.proxy
        self._upstream = http.client.HTTPSConnection("127.0.0.1", self._proxy._cluster.port, context=self._proxy._trust)
        try:
            super().handle()
        finally:
            self._upstream.close()

    def log_message(self, *_):
        pass

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = _call_of(self.command, self.path, body, self.headers.get("Authorization", ""))
        rule, reply = self._proxy._rule_for(call), None
        if rule:
            reply = self._forward(call, body) if rule.after else None
            rule.reached.append(call)
            rule.decided.wait()
            if rule.dropped:
                raise ConnectionAbortedError
            if rule.status:
                call.status = rule.status
                if reply:
                    reply.read()
                later = [] if rule.retry_after is None else [("Retry-After", str(rule.retry_after))]
                refusal = json.dumps(_failure(rule.status)).encode()
                return self._answer(rule.status, [("Content-Type", "application/json"), *later], refusal)
        reply = reply or self._forward(call, body)
        if call.verb == "watch" and reply.status == 200:
            return self._stream(call, reply)
        return self._answer(reply.status, reply.getheaders(), reply.read())

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _forward(self, call, body):
        headers = {name: value for name, value in self.headers.items() if name.lower() != "connection"}
        self._upstream.request(self.command, self.path, body or None, headers)
        reply = self._upstream.getresponse()
        call.status = reply.status
        return reply

    def _head(self, status, headers, framing):
        self.send_response(status)
        for name, value in [*((k, v) for k, v in headers if k.lower() not in _OWN_HEADERS), framing]:
            self.send_header(name, value)
        self.end_headers()

    def _answer(self, status, headers, body):
        self._head(status, headers, ("Content-Length", str(len(body))))
        self.wfile.write(body)

    def _stream(self, call, reply):
        watch = _Watch(call.resource, self._upstream.sock)
        self._head(200, reply.getheaders(), ("Transfer-Encoding", "chunked"))
        self._proxy._watches.append(watch)
        try:
            with suppress(OSError, http.client.HTTPException):
                while (line := reply.readline()).endswith(b"\n"):
                    if not watch.silent:
                        self._chunk(line)
        finally:
            self._proxy._watches.remove(watch)
        if watch.expired:
            self._chunk(json.dumps({"type": "ERROR", "object": _failure(410)}).encode() + b"\n")
        self._chunk(b"")
        self._upstream.close()

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
