"""A stand-in for AWS's `neuronx-cc`. Its NEFF is a 1024-byte header and then the HLO.

The header's sizes, versions and checksum are where real NEFFs have them, though in those a gzipped
tar file follows. Failures are worded as in real logs: a code in brackets, amid other lines.

It refuses what AWS documents or users report the real one to refuse. It reads the protobuf wire
format itself, so that it shares no mistake with the schema under test.

Environment:
    STANDIN_CC_VERSION  the version that it reports
    STANDIN_CC_CALLS    a file that gets one JSON line, with pid and arguments, per compilation
    STANDIN_CC_FAULT    how it fails: fail, too_large, device_memory, killed, no_output, cut_output,
                        cut_tail, hang or broken. Or how its binary is wrong: wrong_mask, wrong_sum,
                        stale_cache or lost_write
    STANDIN_CC_WHEN     limits the fault to graphs that meet all of these conditions, given with
                        spaces between: layers>N, size=N (some tensor has an axis of that size),
                        an operator or a flag
    STANDIN_CC_MEET     a number of calls: each waits until that many have begun
"""

import argparse
import hashlib
import json
import os
import shlex
import signal
import struct
import sys
import time
from collections import defaultdict
from pathlib import Path

VERSION = "2.28.7631.0+standin"
HEADER_BYTES = 1024
CHECKSUM_AT = 172  # an MD5 of all that follows the header
DEFECT_AT = 992  # Real headers have zeros here. Ours may name a defect for libnrt to act out.
DEFECTS = ("wrong_mask", "wrong_sum", "stale_cache", "lost_write")
FAILURES = {
    "fail": "[INTERNAL_ERROR] [NCC_INLA001] An assertion of the back end failed\n(DMACopy: I-1)",
    "too_large": "[ERROR] [NCC_EBVF030] Instructions generated exceed the limit",
    "device_memory": "[ERROR] [NCC_EOOM002] The peak use of HBM is over the limit",
}
OPERATORS = """
    parameter constant iota broadcast reshape transpose slice concatenate pad reverse convert tuple
    get-tuple-element add subtract multiply divide remainder maximum minimum abs floor clamp
    exponential log sqrt rsqrt logistic sine cosine tanh copy compare select and or not dot reduce
    reduce-window gather scatter dynamic-slice dynamic-update-slice sort all-reduce all-gather
    reduce-scatter all-to-all
"""
FLOATS, OTHER_TYPES, TUPLE = {10, 11, 16}, {1, 2, 4, 8}, 13


def install(folder):
    """Put an executable `neuronx-cc` in `folder`, and return its path."""
    from logitpack.backends.hardware import (
        CHIPS,  # The installed program cannot import the product.
    )

    degrees = shlex.quote(json.dumps({target: chip.degrees for target, chip in CHIPS.items()}))
    program = Path(folder) / "neuronx-cc"
    program.parent.mkdir(parents=True, exist_ok=True)
    command = shlex.join([sys.executable, "-I", "-S", __file__])
    program.write_text(f'#!/bin/sh\nexport STANDIN_CC_DEGREES={degrees}\nexec {command} "$@"\n')
    program.chmod(0o755)
    return program


class Refusal(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Refusal(message)


class Message:
    """A protobuf message, with its fields by number."""

    def __init__(self, data):
        self.fields, stream = defaultdict(list), iter(data)
        for tag in _varints(stream):
            length = {1: 8, 5: 4}.get(tag & 7) or next(_varints(stream))
            value = length if tag & 7 == 0 else bytes(next(stream) for _ in range(length))
            self.fields[tag >> 3].append(value)

    def number(self, field):
        return (self.fields[field] or [0])[-1]

    def numbers(self, field):
        return list(_varints(iter(b"".join(self.fields[field]))))

    def raw(self, field):
        return b"".join(self.fields[field])

    def message(self, field):
        return Message(self.raw(field))

    def messages(self, field):
        return [Message(each) for each in self.fields[field]]


def _varints(stream):
    value = shift = 0
    for byte in stream:
        value, shift = value | (byte & 127) << shift, shift + 7
        if byte < 128:
            yield value
            value = shift = 0


def check_module(hlo, degrees=range(1, 33)):
    module, ids, callees = Message(hlo), [], set()
    computations = module.messages(3)
    require(computations, "the module has no computations")
    for computation in computations:
        defined = {}
        for instruction in computation.messages(2):
            require(defined.keys() >= set(instruction.numbers(36)), "an operand follows its user")
            require(callees >= set(instruction.numbers(38)), "a callee follows its caller")
            operands = [defined[each] for each in instruction.numbers(36)]
            _check_instruction(instruction, operands, degrees)
            defined[instruction.number(35)] = instruction
            ids.append(instruction.number(35))
        require(computation.number(6) in defined, "a computation has no root")
        callees.add(computation.number(5))
    require(len(set(ids)) == len(ids) and max(ids) < 2**31, "ids must be unique and below 2^31")
    entry = computations[-1]
    require(entry.number(5) == module.number(6), "the entry computation must come last")
    _check_interface(module, list(defined.values()), defined[entry.number(6)])


def _check_instruction(instruction, operands, degrees):
    opcode, shape = instruction.raw(2).decode(), instruction.message(3)
    require(opcode in OPERATORS.split(), f"[NCC_EVRF001] Operator {opcode} is not supported")
    for each in shape.messages(4) if shape.number(2) == TUPLE else [shape]:
        require(
            each.number(2) in FLOATS | OTHER_TYPES, f"element type {each.number(2)} in {opcode}"
        )
        require(not any(each.numbers(6)), "[NCC_EMOD025] Dynamic shapes are not supported")
        row_major = list(range(len(each.numbers(3))))[::-1]
        require(
            each.fields[5] and each.message(5).numbers(1) == row_major, "not a row-major layout"
        )
    require(opcode != "reduce" or len(operands) == 2, "variadic reduce is not supported")
    if opcode in ("dot", "all-reduce"):
        types = {each.message(3).number(2) for each in operands}
        require(len(types) == 1 and types <= FLOATS, f"{opcode} needs floats of one type")
    if opcode == "all-reduce":
        groups = [each.numbers(1) for each in instruction.messages(49)]
        allowed = [[list(range(degree))] for degree in degrees]
        require(groups in allowed, f"replica groups {groups} do not fit the topology")


def _check_interface(module, instructions, root):
    def names(instruction, key):
        attributes = {each.raw(1): each.raw(2) for each in instruction.message(68).messages(1)}
        return attributes.get(key, b"").decode()

    by_id = {each.number(35): each for each in instructions}
    parameters = {each.number(9): each for each in instructions if each.raw(2) == b"parameter"}
    require(sorted(parameters) == list(range(len(parameters))), "parameter numbers have gaps")
    read = {operand for each in instructions for operand in each.numbers(36)}
    for number, parameter in parameters.items():
        require(names(parameter, b"neff_input_names") == f"input{number}", "an input is misnamed")
        require(parameter.number(35) in read, f"input{number} is never read")

    is_tuple = root.raw(2) == b"tuple"
    results = [by_id[each] for each in root.numbers(36)] if is_tuple else [root]
    require(all(each.raw(2) != b"parameter" for each in results), "a parameter is an output")
    expected = ",".join(f"output{n}" for n in range(len(results)))
    require(names(root, b"neff_output_names") == expected, "the outputs are misnamed")

    shapes = [parameters[number].raw(3) for number in sorted(parameters)]
    host = module.message(4)
    require((host.fields[1], host.raw(2)) == (shapes, root.raw(3)), "a wrong host_program_shape")
    for alias in module.message(8).messages(1):
        index = alias.numbers(1)
        require(len(index) == is_tuple, "an alias does not fit the root")
        require(results[sum(index)].raw(3) == shapes[alias.number(2)], "an alias changes shape")


def _parse(arguments, targets):
    parser = argparse.ArgumentParser(prog="neuronx-cc", allow_abbrev=False)
    parser.add_argument("command", choices=["compile"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--framework", required=True, choices=["XLA"])
    parser.add_argument("--target", required=True, choices=targets)
    parser.add_argument("--model-type", choices=["generic", "transformer", "unet-inference"])
    # Required here because older compilers round float32 products by default.
    parser.add_argument("--auto-cast", required=True, choices=["none", "matmult", "all"])
    parser.add_argument("--auto-cast-type", choices=["bf16", "fp16", "tf32", "fp8_e4m3"])
    parser.add_argument("--optlevel", "-O", choices=["1", "2", "3"])
    parser.add_argument("--logical-nc-config", "--lnc", choices=["1"])
    levels = ["debug", "info", "warning", "error", "critical", "35"]  # AWS's own wrapper passes 35.
    parser.add_argument("--verbose", choices=levels)
    parser.add_argument("--tensorizer-options")
    parser.add_argument("--output", type=Path, default="file.neff")
    parser.add_argument("--logfile", type=Path, default="log-neuron-cc.txt")
    for switch in ("mixed-precision-accumulation", "saturate-infinity", "fast-context-switch"):
        parser.add_argument(f"--enable-{switch}", action="store_true")
    return parser.parse_args(arguments)


def _announce(arguments):
    if calls := os.environ.get("STANDIN_CC_CALLS"):
        with open(calls, "a") as file:
            file.write(json.dumps({"pid": os.getpid(), "arguments": arguments}) + "\n")
        deadline = time.monotonic() + 30
        while Path(calls).read_text().count("\n") < int(os.environ.get("STANDIN_CC_MEET", 0)):
            require(time.monotonic() < deadline, "the other compilations never began")
            time.sleep(0.01)


def _meets(condition, hlo, arguments):
    instructions = Message(hlo).messages(3)[-1].messages(2)
    if condition.startswith("layers>"):
        # A layer takes one exponential for its own keys, and one for those in the cache.
        exponentials = sum(each.raw(2) == b"exponential" for each in instructions)
        return exponentials > 2 * int(condition.removeprefix("layers>"))
    if condition.startswith("size="):
        size = int(condition.removeprefix("size="))
        return any(size in each.message(3).numbers(3) for each in instructions)
    return condition in arguments or any(each.raw(2).decode() == condition for each in instructions)


def _neff(hlo, defect):
    header = struct.pack("<5Q", 2, HEADER_BYTES, len(hlo), 1, 0).ljust(CHECKSUM_AT, b"\0")
    header = (header + hashlib.md5(hlo).digest()).ljust(DEFECT_AT, b"\0") + defect.encode()
    return header.ljust(HEADER_BYTES, b"\0") + hlo


def write_log(path, size):
    """The lines with figures have the form of real ones, and so do the others that look like them.

    The memory is `size` KiB, a quarter of the traffic is spills, and there are `size` instructions.
    """
    traffic = "bytes loaded or saved 4096, {}% input load, 25% output write, {}% spill/reload"
    counts = "modules=1 functions=1 allocs=3 blocks=1 instructions={} Max writers: 1 Max Readers: 2"
    lines = [
        ("ModuleForkPass", f"Inputs to unroll: {counts.format(1)}"),
        ("DMAOptimizationBase", f"DMA optimization In {traffic.format(35, 40)} [sg0000]"),
        ("DMAOptimizationBase", f"DMA optimization Out {traffic.format(50, 25)} [sg0000]"),
        ("HBMUsage", f"Total estimated HBM usage is: {size:.3f}KB"),
        ("BackendPassManager", f"Inputs to neff_packager: {counts.format(size)}"),
    ]
    stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    with open(path, "a") as file:
        file.writelines(f"{stamp} INFO {os.getpid()} [{part}]: {text}\n" for part, text in lines)


def main(arguments):
    fault = os.environ.get("STANDIN_CC_FAULT")
    require(fault != "broken", "ModuleNotFoundError: No module named 'neuronxcc'")
    if arguments == ["--version"]:
        version = os.environ.get("STANDIN_CC_VERSION", VERSION)
        print(f"NeuronX Compiler version {version}\n\nPython version 3.11", file=sys.stderr)
        return
    degrees = json.loads(os.environ["STANDIN_CC_DEGREES"])
    options = _parse(arguments, list(degrees))
    _announce(arguments)
    options.logfile.write_text(f"compiling {options.file}\n")
    hlo = options.file.read_bytes()
    check_module(hlo, degrees[options.target])

    conditions = os.environ.get("STANDIN_CC_WHEN", "").split()
    if not all(_meets(condition, hlo, arguments) for condition in conditions):
        fault = None
    neff = _neff(hlo, fault if fault in DEFECTS else "")
    if fault != "no_output":  # even a failing compiler may leave a file behind
        options.output.write_bytes(neff[: {"cut_output": 100, "cut_tail": -1}.get(fault)])
    if fault in FAILURES:
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        raise Refusal(f"........\n{stamp} The back end exited with code 1: {FAILURES[fault]}")
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        time.sleep(60)
    write_log(options.logfile, len(hlo))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except Refusal as refusal:
        print(refusal, file=sys.stderr)
        sys.exit(70)
