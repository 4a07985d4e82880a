"""Protobuf messages built from a table, so that no compiler or generated code is needed."""

import re
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def caffe_messages(messages: Mapping[str, str], enums: Mapping[str, str]) -> dict[str, Any]:
    """A class for each of `messages`, by name.

    A field is `number name type[=default]`, with `*` after a repeated type. An enum lists its
    values in the order of their numbers, from 0.
    """
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", package="caffe")
    kinds: Any = descriptor_pb2.FieldDescriptorProto
    for name, values in enums.items():
        # Each in a message of its own, since two may have a value of the same name.
        enum = file.message_type.add(name=name).enum_type.add(name="Values")
        for number, value in enumerate(values.split()):
            enum.value.add(name=value, number=number)
    for name, fields in messages.items():
        message = file.message_type.add(name=f"{name}Parameter")
        for number, title, kind, many, default in re.findall(
            r"(\d+) (\w+) (\w+)(\*?)=?([^,]*)", fields
        ):
            label = kinds.LABEL_REPEATED if many else kinds.LABEL_OPTIONAL
            field = message.field.add(name=title, number=int(number), label=label)
            if kind.islower():
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            else:
                field.type = kinds.TYPE_ENUM if kind in enums else kinds.TYPE_MESSAGE
                field.type_name = f".caffe.{kind}" + (".Values" if kind in enums else "Parameter")
            if default:
                field.default_value = default
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    found = {name: pool.FindMessageTypeByName(f"caffe.{name}Parameter") for name in messages}
    return {name: message_factory.GetMessageClass(message) for name, message in found.items()}
