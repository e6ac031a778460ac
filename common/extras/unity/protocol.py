"""The messages of Unity ML-Agents' protocol 1.5, with the field numbers that it publishes.

They are declared here as `mlagents-envs` needs a protobuf too old for TensorBoard.
"""

import functools
import re
from types import SimpleNamespace
from typing import Any

UNITY_SERVICE, UNITY_VERSION = "communicator_objects.UnityToExternalProto", "1.5.0"
# Each field is NUMBER TYPE NAME, with [] if it repeats. A map is a list of entries on the wire.
_SCHEMA = {
    "Message": "1 Header header, 2 FromPlayer output, 3 ToPlayer input",
    "Header": "1 int32 status",
    "FromPlayer": "1 Output step, 2 Hello hello",
    "ToPlayer": "1 Input step, 2 Welcome welcome",
    "Hello": "1 string name, 2 string version, 5 Brain[] brains, 7 string package",
    "Welcome": "1 int32 seed, 2 string version, 3 string package, 4 Skills skills, 5 int32 areas",
    "Skills": "1 bool base, 2 bool joined_pngs, 3 bool mapping, 4 bool hybrid, 6 bool variable, "
    "7 bool groups",
    "Brain": "3 int32[] old_sizes, 6 int32 old_is_continuous, 7 string name, 9 Moves moves",
    "Moves": "1 int32 continuous, 2 int32 branch_count, 3 int32[] branches",
    "Output": "2 AgentsEntry[] behaviours",
    "AgentsEntry": "1 string name, 2 Agents value",
    "Agents": "1 Agent[] agents",
    "Input": "1 ActionsEntry[] behaviours, 4 int32 command, 5 bytes side_channel",
    "ActionsEntry": "1 string name, 2 Actions value",
    "Actions": "1 Action[] actions",
    "Agent": "7 float reward, 8 bool done, 9 bool time_limit, 10 int32 id, 11 bool[] forbidden, "
    "13 Sensor[] sensors, 14 int32 group, 15 float group_reward",
    "Sensor": "1 int32[] shape, 2 int32 compression, 3 bytes pngs, 4 Floats floats, "
    "5 int32[] mapping, 8 string name",
    "Floats": "1 float[] values",
    "Action": "1 float[] old_values, 6 float[] continuous, 7 int32[] discrete",
    "DemoHeader": "1 int32 version, 2 string name, 3 int32 steps, 4 int32 episodes, "
    "5 float mean_reward",
    "DemoStep": "1 Agent agent, 2 Action action",
}


@functools.cache
def unity_messages() -> Any:
    """A protobuf class for each message, by its name."""
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="unity.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message: Any = file.message_type.add(name=name)
        for number, kind, repeats, key in re.findall(r"(\d+) (\w+)(\[\])? (\w+)", fields):
            typed = {"type_name": kind} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            label = "LABEL_REPEATED" if repeats else "LABEL_OPTIONAL"
            message.field.add(name=key, number=int(number), label=label, **typed)
    return SimpleNamespace(**message_factory.GetMessages([file]))
