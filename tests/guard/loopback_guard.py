"""Blocks non-loopback access before it happens: by sockets, ZeroMQ, libiio, and the arguments of subprocesses.

Every Python process of the suite imports this, the system's included, so it needs only the standard library.
"""

import functools
import importlib.machinery
import os
import sys

ALLOWED_URIS_VARIABLE = "AIRSUM_TEST_ADMITTED_URIS"
"""The environment variable with the libiio URIs of the user's bench file, one per line."""

RADIO_SCHEMES = ("ip:", "usb:", "serial:", "local:")

violations = []
"""Libraries suppress exceptions (pyadi-iio turns any into "No device found"), so each is also recorded here."""


class NonLoopbackAccessError(RuntimeError):
    pass


def block_access(description):
    violations.append(description)
    raise NonLoopbackAccessError(f"the tests are restricted to loopback; blocked {description}")


def is_loopback(host):
    import ipaddress

    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_host(host, description):
    if not is_loopback(os.fsdecode(host)):
        block_access(f"{description} {host!r}")


def check_endpoint(endpoint, description):
    """Check an `endpoint` of the form `host`, `host:port` or `[host]:port`."""
    if not is_loopback(endpoint):
        check_host((endpoint.rpartition(":")[0] or endpoint).strip("[]"), description)


def check_uri(uri):
    """Check a libiio URI. A bare `ip:` would scan the network, and `usb:` would open any attached radio."""
    if uri.startswith("xml:") or (uri and uri in os.environ.get(ALLOWED_URIS_VARIABLE, "").splitlines()):
        return
    if not uri.startswith("ip:"):
        block_access(f"the radio {uri!r}")
    check_endpoint(uri.removeprefix("ip:"), "the radio at")


def check_address(text):
    """Check `text` if it is a libiio URI or a TCP endpoint."""
    if text.startswith(RADIO_SCHEMES):
        check_uri(text)
    elif text.startswith("tcp://"):
        check_endpoint(text.removeprefix("tcp://"), "the endpoint")


def parse_yaml_scalars(source):
    """Return every scalar of the YAML document `source`, or none if it is invalid, since it then cannot be loaded."""
    import yaml

    try:
        return [token.value for token in yaml.scan(source) if isinstance(token, yaml.ScalarToken)]
    except yaml.YAMLError:
        return []


def check_command(argv, working_directory):
    """Check the addresses in `argv`, and in the YAML files that it names relative to `working_directory`."""
    argv = [os.fsdecode(argument) for argument in argv]
    for argument in argv:
        value = argument.rpartition("=")[2]
        check_address(value)
        path = os.path.join(working_directory or "", value)  # noqa: PTH118
        if value.endswith((".yaml", ".yml")) and os.path.isfile(path):  # noqa: PTH113
            with open(path, "rb") as file:  # noqa: PTH123
                for text in parse_yaml_scalars(file.read(1 << 20)):
                    check_address(text)
    if argv[0].rpartition("/")[2].startswith("iio_"):
        options = {argument.partition("=")[0] for argument in argv}
        if not options & {"-u", "--uri"} or options & {"-s", "-S", "--scan", "-a", "--auto", "-n", "--network"}:
            block_access(f"{argv[0]} with anything but one --uri, since it would scan")


def _handle_audit_event(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto", "socket.sendmsg"):
        address = arguments[1]
        if isinstance(address, tuple) and isinstance(address[0], str | bytes):
            check_host(address[0], event)
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        if arguments[0] is not None:
            check_host(arguments[0], event)
    elif event == "subprocess.Popen":
        check_command(arguments[1], arguments[2])


def _wrap_with_check(owner, name, check):
    """Wrap `owner.name` so that `check` runs first, with the same arguments."""

    @functools.wraps(getattr(owner, name), assigned=(), updated=())
    def call_with_check(*arguments, **keywords):
        check(*arguments, **keywords)
        return call_with_check.__wrapped__(*arguments, **keywords)

    setattr(owner, name, call_with_check)


def _guard_libiio(iio):
    """Wrap the binding's entry points to the C library, whose sockets raise no Python audit events."""
    _wrap_with_check(iio, "_new_uri", lambda uri: check_uri(uri.decode()))
    _wrap_with_check(iio, "_new_network", lambda host: check_uri("ip:" + (host or b"").decode()))
    _wrap_with_check(iio, "_new_default", lambda: block_access("libiio's default context"))
    _wrap_with_check(iio, "_new_local", lambda: block_access("libiio's local context"))
    _wrap_with_check(iio, "_create_scan_context", lambda *_: block_access("a libiio scan"))


def _guard_zeromq(zmq):
    for name in ("bind", "connect"):
        _wrap_with_check(zmq.Socket, name, lambda _, addr: check_address(os.fsdecode(addr)))


class _GuardImportHook:
    """Patches `iio` and `zmq` on import, so that a process that uses neither does not pay their import time."""

    guards = (("iio", _guard_libiio), ("zmq", _guard_zeromq))

    def find_spec(self, name, path, target=None):
        guard = dict(self.guards).get(name)
        spec = guard and importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), guard(module))
        return spec


@functools.cache
def install():
    sys.addaudithook(_handle_audit_event)
    sys.meta_path.insert(0, _GuardImportHook())
    for name, guard in _GuardImportHook.guards:
        if name in sys.modules:
            guard(sys.modules[name])
