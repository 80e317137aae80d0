"""Inline PTX as C++, so that the emulator runs the asm statements that ship.

A statement becomes a block. Its operands go into registers, as their constraints say; each instruction of its string
becomes a call of ptx.h; and the outputs are copied back. What an instruction does is decided by its text alone. One
that is not in `_INSTRUCTIONS`, or that the card lacks, is refused when a thread reaches it.
"""

import re
from typing import NamedTuple

from .tokens import closing, split, tokenise

_CONSTRAINTS = {"h": "b16", "r": "b32", "l": "b64", "f": "f32", "d": "f64", "n": "b32"}
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


class Refused(Exception):
    pass


class Register(NamedTuple):
    name: str
    kind: str  # such as b32 or f32
    read: bool
    written: bool


class Operands:
    """Those of one instruction, taken from left to right. Each method returns C++."""

    def __init__(self, text, registers):
        self.left, self._registers = _OPERAND.findall(text), registers

    def source(self, kind, count=1):
        return ", ".join(self._register(name, kind, written=False) for name in self._vector(count))

    def destination(self, kind, count=1):
        return ", ".join(self._register(name, kind, written=True) for name in self._vector(count))

    def count(self):
        """A number, or a register that holds one."""
        return self._next() if self.left and self.left[0].isdigit() else self.source("u32")

    def address(self, space):
        """`[%n]` or `[%n + offset]`. Only an address in shared memory fits 32 bits."""
        found = re.fullmatch(r"\[\s*(%\d+)\s*(\+\s*-?\d+)?\s*\]", self._next())
        if not found:
            raise Refused("an address is expected")
        short = space == "shared" and self._find(found[1]).kind == "b32"
        base = self._register(found[1], "u32" if short else "u64", written=False)
        return f"ptx::Address{{StateSpace::{(space or 'generic').upper()}, Size({base}) {found[2] or ''}}}"

    def _next(self):
        if not self.left:
            raise Refused("an operand is missing")
        return self.left.pop(0)

    def _vector(self, count):
        operand = self._next()
        names = [name.strip() for name in operand.strip("{}").split(",")]
        if len(names) != count or (count > 1 and operand[0] != "{"):
            raise Refused(f"{operand} is not {count} registers")
        return names

    def _find(self, name):
        if name not in self._registers:
            raise Refused(f"{name} is not one of the statement's operands")
        return self._registers[name]

    def _register(self, name, kind, written):
        """A register suits a type of its size, except that one of floats does not suit a type of integers."""
        register = self._find(name)
        if register.kind[1:] != kind[1:] or (register.kind[0] == "f" and kind[0] in "us"):
            raise Refused(f"{name} is a .{register.kind} register, where .{kind} is expected")
        if written and not register.written:
            raise Refused(f"{name} is written, but is not an output")
        return register.name


def _move(operands, verb, space, count, kind):
    count = int(count or 1)
    if count * int(kind[1:]) > 128:
        raise Refused("an access is at most 16 bytes wide")
    if verb == "st":
        return f"ptx::st({operands.address(space)}, {operands.source(kind, count)})"
    values = operands.destination(kind, count)
    return f"ptx::ld({operands.address(space)}, {values})"


def _prefetch(operands):
    return f"ptx::prefetch({operands.address('global')})"


def _convert(operands):
    return f"ptx::cvt_bf16x2({operands.destination('b32')}, {operands.source('f32')}, {operands.source('f32')})"


def _extreme(operands, which, nan=""):
    registers = operands.destination("f32"), operands.source("f32"), operands.source("f32")
    return f"ptx::extreme({int(which == 'max')}, {int(bool(nan))}, {', '.join(registers)})"


def _load_matrices(operands, transposed):
    return f"ptx::ldmatrix({operands.destination('b32', 4)}, {operands.address('shared')}, {int(bool(transposed))})"


def _mma(operands, bf16=None):
    d = operands.destination("f32", 4)
    a, b, c = operands.source("b32", 4), operands.source("b32", 2), operands.source("f32", 4)
    return f"ptx::mma({d}, {{{a}, {b}, {c}}}, {int(bool(bf16))})"


def _copy(operands):
    to, source = operands.address("shared"), operands.address("global")
    if operands.count() != "16":
        raise Refused("cp.async.cg copies 16 bytes")
    return f"ptx::cp_async({to}, {source}, {operands.count() if operands.left else 16})"


# The opcode with its modifiers, whose groups go to the function; and the first compute capability that has it.
_INSTRUCTIONS = [
    (r"(ld)(?:\.(global|shared))?(?:\.(?:ca|cg|cs))?(?:\.v([24]))?\.([bus]16|[busf]32|[busf]64)", _move, 0),
    (r"(st)(?:\.(global|shared))?(?:\.(?:wb|cg|cs|wt))?(?:\.v([24]))?\.([bus]16|[busf]32|[busf]64)", _move, 0),
    (r"prefetch\.global\.L[12]", _prefetch, 0),
    (r"cvt\.rn\.bf16x2\.f32", _convert, 80),
    (r"(max|min)\.f32", _extreme, 0),
    (r"(max|min)(\.NaN)\.f32", _extreme, 80),
    (r"ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16", _load_matrices, 75),
    (r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(bf16)\.bf16\.f32", _mma, 80),
    (r"mma\.sync\.aligned\.m16n8k8\.row\.col\.f32\.tf32\.tf32\.f32", _mma, 80),
    (r"cp\.async\.cg\.shared\.global", _copy, 80),
    (r"cp\.async\.commit_group", lambda operands: "emulator_commit_copies()", 80),
    (r"cp\.async\.wait_group", lambda operands: f"emulator_wait_for_copies({operands.count()})", 80),
]


def _instruction(text, registers, capability):
    opcode = text.split()[0]
    for pattern, emit, first in _INSTRUCTIONS:
        if found := re.fullmatch(pattern, opcode):
            if capability < first:
                raise Refused(f"{opcode} needs sm_{first}")
            operands = Operands(text.removeprefix(opcode), registers)
            call = emit(operands, *found.groups())
            if operands.left:
                raise Refused(f"{opcode} has too many operands")
            return f"{call};"
    raise Refused(f"{opcode} is not an instruction that the emulator knows")


def _statement(source, inside, capability):
    """`inside` is the tokens between the parentheses of an asm statement."""
    strings, outputs, inputs, *_ = [*split(inside, ":"), [], []]
    registers, before, after = {}, [], []
    for i, (constraint, *value) in enumerate(split(outputs, ",") + split(inputs, ",")):
        mode, letter = constraint.text[1:-2], constraint.text[-2]
        if letter not in _CONSTRAINTS or mode not in (("=", "+") if constraint in outputs else ("",)):
            raise Refused(f"the constraint {constraint.text[1:-1]} is not one that the emulator knows, in this place")
        register = registers[f"%{i}"] = Register(f"ptx_{i}", _CONSTRAINTS[letter], mode != "=", bool(mode))
        expression = " ".join(source[value[0].start : value[-1].end].split())
        first_value = f"ptx::{register.kind}::of{expression}" if register.read else f"ptx::{register.kind}::UNSET"
        before.append(f"auto {register.name} = {first_value};")
        if register.written:
            after.append(f"ptx::{register.kind}::to({expression}, {register.name});")
    text = re.sub(r"\\[nt]", " ", "".join(string.text[1:-1] for string in strings))
    *instructions, rest = text.split(";")
    if rest.strip():
        raise Refused("an instruction lacks its semicolon")
    calls = [_instruction(instruction.strip(), registers, capability) for instruction in instructions]
    return " ".join([*before, *calls, *after])


def translated(source, capability):
    """`source` with C++ for each asm statement. Every line keeps its number."""
    tokens, pieces, done = tokenise(source), [], 0
    for i in (i for i, token in enumerate(tokens) if token.text == "asm"):
        first = i + 1 + (tokens[i + 1].text == "volatile")
        last = closing(tokens, first)
        try:
            body = _statement(source, tokens[first + 1 : last], capability)
        except Refused as refusal:
            body = f'emulator_refuse("{refusal}");'
        start, end = tokens[i].start, tokens[last].end
        pieces += [source[done:start], f"do {{ {body} }} while (0)", "\n" * source.count("\n", start, end)]
        done = end
    return "".join([*pieces, source[done:]])
