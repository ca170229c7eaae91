"""The `Server` class, which loads the models, opens the ports and shuts down gracefully."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

import grpc
from aiohttp import web
from aiohttp.http_exceptions import BadHttpMessage

from estimator_cls.errors import InputError, RunError
from estimator_cls.serving.server.connections import HEADER_SECONDS, Connections, most_connections
from estimator_cls.serving.server.grpc_api import add_grpc_services
from estimator_cls.serving.server.options import MAX_REQUEST_BYTES, ModelSource, ServerOptions
from estimator_cls.serving.server.rest_api import RestApi
from estimator_cls.serving.server.service import Service

__all__ = ["Server"]

_log = logging.getLogger(__name__)
# Bytes that are not HTTP, such as a gRPC call to the wrong port, get a 400 and no traceback.
_http_log = _log.getChild("http")
_http_log.addFilter(lambda r: not (r.exc_info and isinstance(r.exc_info[1], BadHttpMessage)))
# Threads beyond the admitted requests, so that a full queue is refused at once.
_SPARE_THREADS = 8
_Result = TypeVar("_Result")


class Server:
    """A model server that runs on background threads, from `start` to `stop` or in a `with`.

    Args:
        models: The models to serve.
        options: The ports, batching and limits. By default, `ServerOptions()`.

    Attributes:
        rest_url: The REST address once the server has started, or "" if REST is off.
        grpc_address: The gRPC address once the server has started, or "" if gRPC is off.
    """

    def __init__(self, models: Sequence[ModelSource], options: ServerOptions | None = None) -> None:
        self.options = options or ServerOptions()
        self.rest_url = ""  # Both addresses are known once the server has started.
        self.grpc_address = ""
        self._models = models
        self._service = Service(self.options)
        self._polling = threading.Lock()
        self._stopping = threading.Event()
        self._running = contextlib.ExitStack()
        self._running.callback(self._service.close)
        self._closers: list[Callable[[], Callable[[], object]]] = []

    def start(self, cancel: threading.Event | None = None) -> bool:
        """Load a version of each model, waiting for one to appear, then open the ports.

        Args:
            cancel: An event that ends the wait for a first version.

        Returns:
            True once the server is listening, or False if the wait was cancelled.

        Raises:
            InputError: A model's settings are wrong, or a port cannot be opened.
            RunError: A model has versions, but none of them loads.
        """
        try:
            ports = {"--rest_api_port": self.options.rest_port, "--port": self.options.grpc_port}
            for flag, port in ports.items():
                if port:  # Now, since loading takes a while. Nothing listens until it is done.
                    self._bound(port, flag).close()
            self._service.repository.configure(self._models)
            if not self._await_first_versions(cancel or self._stopping):
                return False
            if self.options.rest_port is not None:
                self._start_rest(self.options.rest_port)
            if self.options.grpc_port is not None:
                self._start_grpc(self.options.grpc_port)
            if self.options.poll_seconds > 0:
                poller = threading.Thread(target=self._poll_until_stopped, daemon=True)
                poller.start()
                self._running.callback(poller.join)
        except BaseException:
            self.stop()
            raise
        return True

    def poll(self, models: Sequence[ModelSource] | None = None) -> None:
        """Look for new versions now.

        Args:
            models: A new list of models to serve, in place of the current one.

        Raises:
            InputError: The new list is not valid. The current one stays in force.
        """
        with self._polling:
            if models is not None:
                self._service.repository.configure(models)
            self._service.repository.poll()

    def stop(self) -> None:
        """Close the ports, answer the requests in progress, and free the models."""
        self._stopping.set()
        # Both ports close before either waits.
        waits = [close() for close in self._closers]
        self._closers.clear()
        for wait in waits:
            wait()
        self._running.close()

    def __enter__(self) -> Self:
        if not self._closers:
            self.start()
        return self

    def __repr__(self) -> str:
        return f"<Server: {self.rest_url or self.grpc_address or 'not started'}>"

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _await_first_versions(self, cancel: threading.Event) -> bool:
        repository, announced = self._service.repository, False
        while True:
            self.poll()
            waiting = repository.waiting_for()
            for source in waiting:
                for number, version in repository.versions(source.name).items():
                    raise RunError(
                        f"{source.name} version {number} cannot be served: {version.error}\n"
                        f"Remove it, or see `estimator-cls validate --model {source.base_path}`."
                    )
                if not announced:
                    _log.info("Waiting for a version of %s in %s", source.name, source.base_path)
            announced = True
            if not waiting or cancel.wait(self.options.poll_seconds or 1):
                return not waiting

    def _poll_until_stopped(self) -> None:
        while not self._stopping.wait(self.options.poll_seconds):
            self.poll()

    def _address(self, port: int) -> str:
        host = self.options.host
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def _cannot_listen(self, port: int, flag: str, reason: str) -> InputError:
        return InputError(
            f"Cannot listen on {self._address(port)}: {reason}. Choose another {flag} or --host."
        )

    def _pool(self) -> ThreadPoolExecutor:
        threads = self.options.max_pending_requests + _SPARE_THREADS
        return self._running.enter_context(ThreadPoolExecutor(threads, "request"))

    def _bound(self, port: int, flag: str) -> socket.socket:
        listener = socket.socket(socket.AF_INET6 if ":" in self.options.host else socket.AF_INET)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((self.options.host, port))
        except OSError as error:
            listener.close()
            raise self._cannot_listen(port, flag, error.strerror or str(error)) from error
        return listener

    def _start_rest(self, port: int) -> None:
        listener = self._bound(port, "--rest_api_port")
        listener.listen(1024)
        self.rest_url = f"http://{self._address(listener.getsockname()[1])}"
        api = RestApi(self._service, self._pool())
        connections = Connections(api.handle)
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, name="rest", daemon=True)
        thread.start()
        self._running.callback(loop.close)
        self._running.callback(thread.join)
        self._running.callback(loop.call_soon_threadsafe, loop.stop)

        def on_loop(work: Coroutine[object, object, _Result]) -> Callable[[], _Result]:
            return asyncio.run_coroutine_threadsafe(work, loop).result

        async def listen() -> tuple[web.ServerRunner, asyncio.Task[None]]:
            # The body's size has to be checked while it inflates, so that is not left to aiohttp.
            server = web.Server(
                connections.handle, auto_decompress=False, access_log=None, logger=_http_log
            )
            runner = web.ServerRunner(server, shutdown_timeout=self.options.timeout_seconds)
            await runner.setup()
            return runner, loop.create_task(connections.serve(listener, server))

        async def drain() -> None:
            accepting.cancel()
            await asyncio.wait([accepting])
            await api.drain()
            await runner.cleanup()

        runner, accepting = on_loop(listen())()
        self._closers.append(lambda: on_loop(drain()))

    def _start_grpc(self, port: int) -> None:
        server = grpc.server(
            self._pool(),
            options=[
                ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
                ("grpc.server_handshake_timeout_ms", round(1000 * HEADER_SECONDS)),
                ("grpc.max_allowed_incoming_connections", most_connections()),
                ("grpc.so_reuseport", 0),  # Or a second server would silently share the port.
            ],
        )
        add_grpc_services(server, self._service)
        try:
            self.grpc_address = self._address(server.add_insecure_port(self._address(port)))
        except RuntimeError as error:
            raise self._cannot_listen(port, "--port", "it is in use or not allowed") from error
        server.start()
        self._closers.append(lambda: server.stop(grace=self.options.timeout_seconds).wait)
