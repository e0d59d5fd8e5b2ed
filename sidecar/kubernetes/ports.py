"""Which of a pod's ports is the service's."""

import re

from sidecar.config.plain import Map, maps_at, number_at, text_at
from sidecar.kubernetes.objects import PREFIX, NothingToDo, Service, Unfit, Workload, is_tcp
from sidecar.kubernetes.services import own_target

HOW_TO_NAME = f"write `servicePort: PORT` in the annotation {PREFIX}values"

# Databases, brokers, mail and TLS. The sidecar would refuse their callers.
_OTHER_PORTS = (
    *(22, 25, 53, 389, 443, 587, 636, 1433, 1521, 1883, 2181, 3306, 4222, 5432, 5671, 5672),
    *(6379, 8443, 9042, 9092, 9300, 11211, 26257, 26379, 27017),
)
_OTHER_NAMES = re.compile(
    r"(tcp|udp|tls|https|wss|ssh|smtp|dns|ldap|amqp|mqtt|nats|kafka|redis|memcached?|mysql|postgres(ql)?|mongo(db)?|cql)\b"
)
_HTTP_NAMES = re.compile(r"(http2?|h2c|grpc|ws)\b")


def find_service_port(workload: Workload, container: Map, services: list[Service]) -> int | None:
    """None if it listens on none. A container need not declare its ports, so its Services are asked too."""
    names: dict[int, list[str]] = {}
    for port in filter(is_tcp, maps_at(container, "ports")):
        names.setdefault(number_at(port, "containerPort") or 0, []).append(text_at(port, "name"))
    named_http = [number for number, called in names.items() if "http" in called]
    elsewhere = {
        number_at(port, "containerPort") for each in workload.containers for port in maps_at(each, "ports")
    }
    declared, targeted = list(names), list[int]()
    for service in () if workload.is_job else services:
        for port in service.ports:
            number = workload.port_called(own_target(service, port))
            if number and (number in declared or not (declared or number in elsewhere)):
                targeted.append(number)
                said = text_at(port, "name"), text_at(port, "appProtocol").rpartition("/")[2]
                names.setdefault(number, []).extend(said)
    candidates = named_http or list(dict.fromkeys(targeted)) or declared
    usable = [number for number in candidates if _may_be_http(number, names[number])]
    if candidates and len(usable) < len(candidates) and not any(_is_http(names[number]) for number in usable):
        other = next(number for number in candidates if number not in usable)
        raise NothingToDo(f"port {other} does not look like plain HTTP. If it is, {HOW_TO_NAME}")
    if len(usable) > 1:
        raise Unfit(f"it has several ports: name one `http`, or {HOW_TO_NAME}")
    return usable[0] if usable else None


def _is_http(names: list[str]) -> bool:
    return any(map(_HTTP_NAMES.match, names))


def _may_be_http(number: int, names: list[str]) -> bool:
    return _is_http(names) or not (number in _OTHER_PORTS or any(map(_OTHER_NAMES.match, names)))
