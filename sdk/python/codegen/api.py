"""Generates firebreak._async.api: a typed method for each call, which takes the fields of its request."""

from __future__ import annotations

import keyword
import re
import textwrap
from collections.abc import Iterator

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
    MethodDescriptorProto,
    ServiceDescriptorProto,
)
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field

from codegen import HEADER, messages

# A call in doubt is repeated only if it has a request id, only reads, or is here with the condition for that.
_READS = re.compile("(Get|List|Query|Read|Stat)[A-Z]")
_REPEATABLE = {
    "AdvanceCARotation": "True",
    "BeginCARotation": "True",
    "CancelCommand": "True",
    "CloseEngagement": "True",
    "CordonNode": "True",
    "ExtendSandbox": "True",
    "MakeSnapshotDurable": "True",
    "ReadDecoys": "not last",
    "RemoveFile": "bool(allow_missing)",
    "ResizeTerminal": "True",
    "SetCallbackResponse": "True",
    "WriteStdin": "offset is not None",
}

_DURATION = ".google.protobuf.Duration"
_SCALARS = {
    Field.TYPE_STRING: "str",
    Field.TYPE_BYTES: "bytes",
    Field.TYPE_BOOL: "bool",
    Field.TYPE_DOUBLE: "float",
    Field.TYPE_FLOAT: "float",
}

_TOP = '''"""Every call of the API."""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncGenerator, Mapping, Sequence

from google.protobuf.field_mask_pb2 import FieldMask
from google.protobuf.timestamp_pb2 import Timestamp

from firebreak import v1
from firebreak._async import runtime
from firebreak._async.wire import AsyncStream, Caller
from firebreak._requests import build, duration, new_id


class AsyncApi:
    """Has a method for each call, which takes the fields of its request and returns its whole reply.

    A duration is in seconds. A request id is made up unless it is given. A call with pages also has a method that
    ends in _all, which yields the items of them all.
    """

    def __init__(self, caller: Caller) -> None:
        self.caller = caller

    def with_options(self, *, timeout_seconds: float | None = None, patience_seconds: float | None = None) -> AsyncApi:
        """Returns the same API with a deadline for each try of a call, or with another patience."""
        caller = self.caller
        if timeout_seconds is not None:
            caller = dataclasses.replace(caller, timeout=timeout_seconds)
        if patience_seconds is not None:
            caller = dataclasses.replace(caller, patience_seconds=patience_seconds)
        return AsyncApi(caller)
'''


def module(protos: FileDescriptorSet) -> str:
    files = messages.public(protos)
    writer = _Writer(files)
    calls = [(file, service, method) for file in files for service in file.service for method in service.method]
    names = [method.name for _, _, method in calls]
    if len(set(names)) < len(names) or not _REPEATABLE.keys() <= set(names):
        raise SystemExit("error: two services have a call of one name, or codegen/api.py names a call that has gone")
    return "\n".join([HEADER.format("") + _TOP, *(line for call in calls for line in writer.methods(*call)), ""])


class _Writer:
    def __init__(self, files: list[FileDescriptorProto]) -> None:
        self._messages: dict[str, DescriptorProto] = {}
        self._comments: dict[tuple[str, str], str] = {}
        for file in files:
            said = {tuple(at.path): " ".join(at.leading_comments.split()) for at in file.source_code_info.location}
            for i, message in enumerate(file.message_type):
                full = f".{file.package}.{message.name}"
                self._messages |= {full: message} | {f"{full}.{inner.name}": inner for inner in message.nested_type}
                for j, field in enumerate(message.field):
                    path = (file.MESSAGE_TYPE_FIELD_NUMBER, i, message.FIELD_FIELD_NUMBER, j)
                    self._comments[message.name, field.name] = said.get(path, "")
            for i, service in enumerate(file.service):
                for j, method in enumerate(service.method):
                    path = (file.SERVICE_FIELD_NUMBER, i, service.METHOD_FIELD_NUMBER, j)
                    self._comments[service.name, method.name] = said.get(path, "")

    def methods(
        self, file: FileDescriptorProto, service: ServiceDescriptorProto, method: MethodDescriptorProto
    ) -> Iterator[str]:
        name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", method.name).lower()
        path = repr(f"/{file.package}.{service.name}/{method.name}")
        request, reply = self._messages[method.input_type], self._messages[method.output_type]
        summary = self._comments[service.name, method.name] or f"Calls {service.name}.{method.name}."
        returns = f"AsyncStream[v1.{reply.name}]" if method.server_streaming else f"v1.{reply.name}"
        define = "def" if method.server_streaming else "async def"

        fields = [] if method.client_streaming else list(request.field)
        if method.client_streaming:
            parameters, argument = f"self, requests: runtime.Source[v1.{request.name}]", "requests"
        else:
            parameters, argument = self._parameters(fields), "request"
        yield f"    {define} {name}({parameters}) -> {returns}:"
        yield from self._docstring(summary, request, fields)
        if not method.client_streaming:
            yield _build(request, fields)
        if method.server_streaming:
            yield f"        return self.caller.stream({path}, {argument}, v1.{reply.name})"
        elif method.client_streaming:
            yield f"        return await self.caller.upload({path}, requests, v1.{reply.name})"
        else:
            safe = _READS.match(method.name) or any(field.name == "request_id" for field in fields)
            repeatable = _REPEATABLE.get(method.name, str(bool(safe)))
            yield f"        return await self.caller.unary({path}, request, v1.{reply.name}, repeatable={repeatable})"

        if any(field.name == "page_token" for field in fields):
            items = next(field for field in reply.field if field.label == Field.LABEL_REPEATED)
            fields = [field for field in fields if field.name != "page_token"]
            yield f"    async def {name}_all({self._parameters(fields)}) -> AsyncGenerator[{_item_type(items)}]:"
            yield f'        """Yields the {items.name} of every page of {name}."""'
            yield _build(request, fields)
            yield f"        async for page in self.caller.pages({path}, request, v1.{reply.name}):"
            yield f"            for item in page.{items.name}:"
            yield "                yield item"

    def _parameters(self, fields: list[Field]) -> str:
        keywords = [f"{_parameter(field)}: {self._type(field)} | None = None" for field in fields]
        return ", ".join(["self", "*", *keywords]) if keywords else "self"

    def _type(self, field: Field) -> str:
        entry = self._messages.get(field.type_name)
        if entry and entry.options.map_entry:
            return f"Mapping[{_item_type(entry.field[0])}, {_item_type(entry.field[1])}]"
        return f"Sequence[{_item_type(field)}]" if field.label == Field.LABEL_REPEATED else _item_type(field)

    def _docstring(self, summary: str, request: DescriptorProto, fields: list[Field]) -> Iterator[str]:
        lines = textwrap.wrap(summary, 105)
        if said := [(field, text) for field in fields if (text := self._comments[request.name, field.name])]:
            lines += ["", "Args:"]
            for field, text in said:
                lines += textwrap.wrap(f"    {_parameter(field)}: {text}", 105, subsequent_indent=" " * 8)
        text = "\n".join(lines).replace("\\", "\\\\").replace('"""', "'''")
        yield textwrap.indent(f'"""{text}\n"""', " " * 8)


def _parameter(field: Field) -> str:
    if field.type_name == _DURATION:
        return f"{field.name}_seconds"
    return f"{field.name}_" if keyword.iskeyword(field.name) else field.name


def _item_type(field: Field) -> str:
    short = field.type_name.rpartition(".")[2]
    if field.type_name == _DURATION:
        return "float"
    if field.type_name.startswith(".google."):
        return short
    if field.type == Field.TYPE_ENUM:
        return f"v1.{short}.ValueType"
    return f"v1.{short}" if short else _SCALARS.get(field.type, "int")


def _build(request: DescriptorProto, fields: list[Field]) -> str:
    def value(field: Field) -> str:
        if field.name == "request_id":
            return "request_id or new_id()"
        return f"duration({_parameter(field)})" if field.type_name == _DURATION else _parameter(field)

    return f"        request = build(v1.{request.name}, {{{', '.join(f'{f.name!r}: {value(f)}' for f in fields)}}})"
